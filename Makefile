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

system-test: $(VENV)/.has-$(EXTRAS) $(VENV)-ray/.has-ray
	$(BIN)/pytest --numprocesses 2 -m system $(PYTEST_FLAGS)
	RAY_PYTHON=$(abspath $(VENV))-ray/bin/python $(BIN)/pytest tests/system $(PYTEST_FLAGS)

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

# It sees the packages of the other one, which is kept free of Ray.
$(VENV)-ray/.has-ray: tests/system/ray_programs/requirements.txt | $(VENV)/.has-$(EXTRAS)
	$(BIN)/python -m venv $(VENV)-ray
	$(BIN)/python -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
		>"$$(echo $(VENV)-ray/lib/*/site-packages)/outer.pth"
	$(VENV)-ray/bin/pip install --quiet --requirement $<
	touch $@
