PYTHON ?= python$(shell cat .python-version)

.PHONY: demo test constraints

demo: .venv-demo/stamp
	.venv-demo/bin/lightning-extend demo

test: .venv/stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest -q -n 2 --dist loadfile

# Moves `make test` to the latest releases. This needs uv.
constraints:
	uv pip compile pyproject.toml --quiet --extra dev --universal --python-version $(shell cat .python-version) \
		--upgrade --no-annotate --custom-compile-command "make constraints" --output-file constraints/newest.txt

.venv/stamp: pyproject.toml constraints/newest.txt .python-version
	$(PYTHON) -m venv --clear .venv
	.venv/bin/pip install --quiet --constraint constraints/newest.txt --editable ".[dev]"
	touch $@

.venv-demo/stamp: pyproject.toml
	python3 -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable ".[demo]"
	touch $@
