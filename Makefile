VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist worksteal --timeout 900
OLD_LIGHTNING = 2.5.0.post0

.PHONY: demo lint test test-slow test-old test-horovod soak bench

$(VENV)/ready: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@

demo: $(VENV)/ready
	$(BIN)/python examples/digits/demo.py

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST)

test-slow: $(VENV)/ready
	$(PYTEST) -m slow

# The oldest Lightning lies in front of the usual environment, and is tested in the other namespace.
# Its progress bar fails on a newer Rich.
$(VENV)/old/ready: $(VENV)/ready
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) \
		lightning==$(OLD_LIGHTNING) pytorch-lightning==$(OLD_LIGHTNING) rich==13.9.4
	touch $@

test-old: $(VENV)/old/ready
	PYTHONPATH=$(abspath $(<D)) LIGHTNING=lightning.pytorch $(PYTEST) --ignore tests/fingerprint --ignore tests/kernels

# Horovod asks for C++14 and torch needs C++17, so the compiler is wrapped.
$(VENV)/horovod/ready: | $(VENV)/ready
	$(BIN)/pip install -q cffi cloudpickle setuptools wheel
	printf '#!/bin/sh\nexec g++ "$$@" -std=c++17 -g0\n' > $(VENV)/cxx17 && chmod +x $(VENV)/cxx17
	CXX=$(abspath $(VENV))/cxx17 MAKEFLAGS=-j2 HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 \
		HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
		$(BIN)/pip install -q --no-build-isolation --no-cache-dir --no-deps --target $(@D) horovod==0.28.1
	touch $@

test-horovod: $(VENV)/horovod/ready
	PYTHONPATH=$(abspath $(<D)) $(PYTEST) -n 0 -m horovod

soak: $(VENV)/ready
	KILLS=100 $(PYTEST) -n 0 -s --timeout 0 tests/trainer/test_kills.py

bench: $(VENV)/ready
	$(BIN)/python -m benchmarks $(ONLY)
