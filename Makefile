PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/.demo
	$(BIN)/rowmill demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench SUITES="step lookup"` runs only those.
bench: .venv/.dev
	$(BIN)/python -m benchmarks $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[demo]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[demo,dev]'
	touch $@ .venv/.demo
