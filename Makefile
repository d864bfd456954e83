# Either interpreter may be given as a path, as in `make test-oldest OLDEST_PYTHON=/usr/bin/python3.11`.
NEWEST := $(shell cat .python-version)
OLDEST := 3.11
PYTHON ?= python$(NEWEST)
OLDEST_PYTHON ?= python$(OLDEST)

PYTEST_OPTIONS ?= -q -n 2 --dist loadfile
PIN := uv pip compile pyproject.toml --quiet --upgrade --no-annotate --custom-compile-command "make constraints"

.PHONY: demo test test-oldest constraints

demo: .venv-demo/stamp
	.venv-demo/bin/lightning-extend demo

test: .venv/stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest $(PYTEST_OPTIONS)

test-oldest: .venv-oldest/stamp
	.venv-oldest/bin/pytest $(PYTEST_OPTIONS)

# Moves `make test` to the latest releases, and `make test-oldest` to the floors in pyproject.toml. This needs uv.
constraints:
	$(PIN) --extra dev --python-version $(NEWEST) --universal --output-file constraints/newest.txt
	$(PIN) --extra test --python-version $(OLDEST) --python-platform x86_64-manylinux_2_28 \
		--resolution lowest-direct --output-file constraints/oldest.txt

.venv/stamp: pyproject.toml constraints/newest.txt .python-version
	$(PYTHON) -m venv --clear .venv
	.venv/bin/pip install --quiet --constraint constraints/newest.txt --editable ".[dev]"
	touch $@

# pyenv would obey .python-version, and so hide the older Python.
.venv-oldest/stamp: pyproject.toml constraints/oldest.txt
	PYENV_VERSION=$(OLDEST) $(OLDEST_PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints/oldest.txt --editable ".[test]"
	touch $@

.venv-demo/stamp: pyproject.toml
	python3 -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable ".[demo]"
	touch $@
