PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --no-compile
PINS := --constraint constraints.txt
INSTALL := $(BIN)/python $(PIP) $(PINS)
# The pins were chosen on Python 3.11. A newer one may lack them, so there the demo does without.
DEMO_PINS = $(if $(filter 3.11.%,$(shell $(BIN)/python --version)),$(PINS))
# On all cores, where pip would use one, and without the packages' own tests and model zoos. Some
# packages hold files for other versions of Python.
UNUSED := /(tests|test|transformers/models/[^/]*|testing/_internal)/
COMPILE := $(BIN)/python -m compileall -qq -j0 -x '$(UNUSED)' src .venv/lib || true

.PHONY: demo test test-oldest test-newest lint bench

demo: .venv/.demo
	$(BIN)/rowmill demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

# Outside CI, these run the quick tests on the floors in pyproject.toml and on the newest releases:
# `make test-oldest PYTHON=python3.11` and `make test-newest PYTHON=python3.14`. A torch that this
# Python already has is used, if its version fits.
QUICK ?= tests/release tests/optim/test_against_torch.py tests/state/test_pending_decay.py \
	tests/ops/test_anomaly_mode.py tests/cpu/test_doctor.py
test-oldest: VERSIONS := --constraint build/oldest/floors.txt
test-oldest test-newest: test-%:
	$(PYTHON) -m venv --clear --system-site-packages build/$*
	tr , '\n' < pyproject.toml | sed -n 's/.*"\([a-z.-]\{1,\}\)>=\([0-9.]*\).*/\1==\2/p' > build/$*/floors.txt
	build/$*/bin/python $(PIP) --only-binary :all: $(VERSIONS) --editable '.[serve,onnx]' \
		hypothesis pytest pytest-timeout scikit-learn
	build/$*/bin/python -m pytest --quiet $(QUICK)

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
	$(BIN)/python $(PIP) $(DEMO_PINS) --editable '.[demo]'
	$(COMPILE)
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[demo,dev]'
	$(COMPILE)
	touch $@ .venv/.demo
