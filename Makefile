PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# On all cores, where pip would use one, and without the packages' own tests and model zoos. Some
# packages hold files for other versions of Python.
UNUSED := /(tests|test|transformers/models/[^/]*|testing/_internal)/
COMPILE := $(BIN)/python -m compileall -qq -j0 -x '$(UNUSED)' src .venv/lib || true

.PHONY: demo test lint bench

demo: .venv/.demo
	$(BIN)/rowmill demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

# `make bench SUITES="step lookup"` runs only those.
bench: .venv/.dev build/peers/.installed
	$(BIN)/python -m benchmarks $(SUITES)

# Only the suites that need them see these. TorchRec's own requirements would bring FBGEMM's GPU build.
build/peers/.installed: benchmarks/peers.txt | $(BIN)/python
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[demo]'
	$(COMPILE)
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[demo,dev]'
	$(COMPILE)
	touch $@ .venv/.demo
