VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
# Tests start many processes, and each would compile the package and the tests anew.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2 --dist worksteal --timeout 900 --every $(EVERY) --turn $(TURN)
EVERY ?= 1
TURN ?= 0
OLD_LIGHTNING = 2.5.0.post0
TRITON = 3.6.0
NEWEST ?= .venv-newest
LIGHTNING_REPOSITORY ?= https://github.com/Lightning-AI/pytorch-lightning
LIGHTNING_TESTS ?= loops checkpointing callbacks
LIGHTNING_JOBS ?= 2

.PHONY: demo lint test test-slow test-old test-newest test-libraries test-deepspeed test-cards test-horovod test-launchers test-slurm test-lightning soak bench

# Compiling every module would take most of the time. Python compiles those that it imports, and keeps them.
$(VENV)/demo-ready: requirements-demo.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -r requirements-demo.txt -e .
	touch $@

# Tests start many processes, so here all is compiled. Some packages hold files that cannot be.
$(VENV)/ready: requirements-dev.txt $(VENV)/demo-ready
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@

demo: $(VENV)/demo-ready
	PYTHONDONTWRITEBYTECODE= $(BIN)/python examples/digits/demo.py

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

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

# Left out are the tests that do not depend on Lightning's version.
ANY_LIGHTNING = differential hashing kernels layout ledger objects torch_internals upstream imports \
	core/test_histories.py core/test_run.py data/test_later_fits.py ranks/test_exit.py trainer/test_kills.py \
	diagnose/test_non_finite.py diagnose/test_shadow.py diagnose/test_stored.py diagnose/test_trace.py \
	loop/test_control_flow.py loop/test_data.py loop/test_divergence.py loop/test_resuming.py \
	loop/test_script_data.py test_benchmarks.py test_docs.py test_examples.py test_thinning.py test_version.py

test-old: $(VENV)/old/ready
	PYTHONPATH=$(abspath $(<D)) LIGHTNING=lightning.pytorch $(PYTEST) $(ANY_LIGHTNING:%=--ignore tests/%)

# The newest torch and torchvision, as a user gets them, in an environment of their own. uv can overrule the pinned torch.
$(NEWEST)/bin/uv:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install -q uv

test-newest: BIN = $(NEWEST)/bin
test-newest: $(NEWEST)/bin/uv
	echo torch > $(NEWEST)/unpinned.txt
	$(BIN)/uv pip install -q --upgrade --python $(BIN)/python --overrides $(NEWEST)/unpinned.txt \
		-r requirements-dev.txt torchvision -e .
	$(BIN)/python -c "import torch, torchvision; print('torch', torch.__version__, 'torchvision', torchvision.__version__)"
	$(PYTEST)

$(VENV)/libraries/ready: requirements-libraries.txt requirements-libraries-no-deps.txt $(VENV)/ready
	$(BIN)/pip install -q -r requirements-demo.txt -r requirements-libraries.txt
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) -r requirements-libraries-no-deps.txt
	touch $@

test-libraries: $(VENV)/libraries/ready
	PYTHONPATH=$(abspath $(<D)) $(PYTEST) -m libraries tests/libraries tests/transformers tests/diagnose/test_guard.py

$(VENV)/deepspeed/ready: | $(VENV)/ready
	DS_BUILD_OPS=0 $(BIN)/pip install -q --upgrade --no-deps --no-build-isolation --target $(@D) \
		deepspeed==0.20.3 einops hjson msgpack ninja py-cpuinfo
	touch $@

test-deepspeed: $(VENV)/deepspeed/ready
	PYTHONPATH=$(abspath $(<D)) $(PYTEST) -n 0 -m deepspeed tests/strategies

$(VENV)/triton/ready: | $(VENV)/ready
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) triton==$(TRITON)
	touch $@

test-cards: $(VENV)/triton/ready
	PYTHONPATH=$(abspath $(<D)) $(PYTEST) -m triton tests/kernels/test_cards.py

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

$(VENV)/launchers/ready: requirements-launchers.txt | $(VENV)/ready
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) -r requirements-launchers.txt
	touch $@

test-launchers: $(VENV)/launchers/ready
	PYTHONPATH=$(abspath $(<D)) $(PYTEST) -n 0 -m launchers tests/launchers

test-slurm: $(VENV)/ready
	$(PYTEST) -n 0 -m slurm

# Lightning's own tests, with the callback added. No source distribution holds them, so they come from its repository.
# The tests of legacy checkpoints need files that it does not hold.
LIGHTNING_TAG ?= $(shell $(BIN)/python -c "from importlib.metadata import version; print(version('lightning'))")
UPSTREAM = $(abspath $(VENV))/upstream

$(VENV)/upstream/packages/ready: | $(VENV)/ready
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) cloudpickle 'omegaconf>=2.4' pytest-rerunfailures
	touch $@

test-lightning: $(VENV)/upstream/packages/ready
	test -d $(UPSTREAM)/$(LIGHTNING_TAG) || git -c advice.detachedHead=false clone -q --depth 1 --sparse \
		--branch $(LIGHTNING_TAG) $(LIGHTNING_REPOSITORY) $(UPSTREAM)/$(LIGHTNING_TAG)
	git -C $(UPSTREAM)/$(LIGHTNING_TAG) sparse-checkout set tests
	cd $(UPSTREAM)/$(LIGHTNING_TAG)/tests && PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(CURDIR):$(abspath $(<D)) \
		$(abspath $(BIN))/python -m pytest -q -n $(LIGHTNING_JOBS) --timeout 900 -rfEX -p tests.upstream.plugin \
		--ignore tests_pytorch/checkpointing/test_legacy_checkpoints.py $(LIGHTNING_TESTS:%=tests_pytorch/%)

SOAK = $(PYTEST) -n 0 -s --timeout 0

soak: $(VENV)/libraries/ready
	KILLS=100 $(SOAK) -m "" tests/trainer/test_kills.py
	KILLS=20 $(SOAK) -m "" tests/autoresume/test_kills.py
	FAULTS=1000 $(SOAK) tests/autoresume/test_failed_writes.py
	STOPS=100 $(SOAK) -m "" tests/trainer/test_stop_soak.py
	PROGRAMS=3000 $(SOAK) -m "" tests/differential/test_no_harm.py
	PROGRAMS=300 $(SOAK) -m libraries tests/transformers/test_no_harm.py
	COMBINATIONS=500 $(SOAK) tests/trainer/test_combinations.py
	HISTORIES=500 $(SOAK) tests/core/test_histories.py
	STATE_PROGRAMS=1500 $(SOAK) tests/state/property/test_rule.py

bench: $(VENV)/ready
	$(BIN)/pip install -q transformers
	$(BIN)/python -m benchmarks $(ONLY)
