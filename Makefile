# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN = $(VENV)/bin

.PHONY: demo test lint system-test bench

demo: $(VENV)/.has-package
	$(BIN)/asyncluster demo

test: $(VENV)/.has-$(EXTRAS)
	$(BIN)/python -m compileall -q src  # hundreds of processes import it
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not system" $(PYTEST_FLAGS)

lint: $(VENV)/.has-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

system-test: $(VENV)/.has-$(EXTRAS)
	$(BIN)/pytest --numprocesses 2 -m system $(PYTEST_FLAGS)
	$(BIN)/pytest tests/system $(PYTEST_FLAGS)

bench:  # the calls; docs/benchmarks.md has the commands for the rest
	PYTHON=$(PYTHON) bench/run

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.has-$(EXTRAS): pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
