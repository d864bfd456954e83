PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/demo.stamp
	$(BIN)/lightning-extend demo

test: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

# Installs the package with the extra that the stamp names.
.venv/%.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
