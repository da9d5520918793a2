PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench gpu

demo: $(VENV)/.has-demo
	$(BIN)/python experiments/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/.has-bench
	$(BIN)/python -m experiments.benchmarks

# The tests that bear on a device, and the everyday benchmarks. It writes out/gpu/benchmarks.md.
gpu: $(VENV)/.has-gpu
	$(BIN)/python -c "import jax; jax.devices('gpu')"
	$(BIN)/python -m pytest -q tests/engine/test_accelerator.py tests/engine/test_against_numpy.py
	$(BIN)/python -m experiments.benchmarks --out out/gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs, once.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
