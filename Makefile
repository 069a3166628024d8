PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without npm, the test of the dashboards against Grafana's schema skips.
GRAFANA_SCHEMA := $(if $(shell command -v npm),tests/grafana/node_modules/.package-lock.json)
# The CUDA build of torch for the NCCL tests. Each release gets an environment of its own, of about 5 GB.
TORCH ?= 2.14.1
CUDA_ENV := .venv-cuda/$(TORCH)
# What `make test-platforms` runs under: Python packages, and programs from conda-forge.
PLATFORMS_ENV := .venv-platforms
TOOLS := .tools
# Other Pythons from conda-forge, where t means free-threaded, and Debian 11 for its systemd 247, which needs root.
PYTHONS := $(foreach version,2.7 3.6 3.10 3.11 3.12 3.13 3.13t 3.14 3.14t 3.15,.platforms/python$(version)/bin/python)
OLD_DEBIAN := $(if $(shell [ "$$(id -u)" = 0 ] && command -v debootstrap),.platforms/debian-11/.installed)
# The tools that `make bench-goodput` compares, with one Python and one torch for all. It takes about 5 GB.
PEERS_ENV := .platforms/peers
PYTEST := TEST_CUDA_ENV=$(CUDA_ENV) $(BIN)/pytest
IN_PARALLEL := -n 3 --dist worksteal

.PHONY: demo check test test-all test-nccl test-gpu test-platforms lint simulate setup
.PHONY: bench bench-overhead bench-recorder bench-latency bench-scale bench-daemons bench-saves bench-restarts
.PHONY: bench-report bench-checks bench-checks-cuda bench-wrong-training bench-slowdowns bench-holds
.PHONY: bench-goodput

demo: setup
	$(BIN)/meshdog demo $(ARGS)

check: lint
	$(PYTEST) $(IN_PARALLEL) -m "not slow" tests/unit $(ARGS)

test: setup
	$(BIN)/python -m compileall -q watchdog collectors tests
	$(PYTEST) $(IN_PARALLEL) -m "not slow" $(ARGS)

test-all: test $(VENV)/.launchers $(GRAFANA_SCHEMA) $(CUDA_ENV)/stand-in/libcuda.so.1
	$(PYTEST) $(IN_PARALLEL) -m slow $(ARGS)

test-nccl: $(VENV)/.dev $(CUDA_ENV)/stand-in/libcuda.so.1
	$(PYTEST) $(IN_PARALLEL) -m "not gpu" tests/nccl $(ARGS)

test-gpu: $(VENV)/.dev $(CUDA_ENV)/.installed
	$(PYTEST) -m gpu $(ARGS)

test-platforms: setup $(PLATFORMS_ENV)/.installed $(TOOLS)/.installed $(PYTHONS) $(OLD_DEBIAN) .platforms/openmpi
	$(PYTEST) tests/platforms $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	if $(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then $(BIN)/lint-imports; \
	else echo "The import rules were not checked: import-linter needs Python 3.11 or later."; fi

simulate: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m simulator $(ARGS)

bench-report: setup $(CUDA_ENV)/stand-in/libcuda.so.1
	TEST_CUDA_ENV=$(CUDA_ENV) $(BIN)/python benchmarks/report_accuracy.py $(ARGS)

bench-scale: setup
	$(BIN)/python benchmarks/scale.py $(ARGS)

bench-daemons: setup
	$(BIN)/python benchmarks/daemons.py $(ARGS)

bench-holds: setup
	$(BIN)/python benchmarks/holds.py $(ARGS)

bench: setup
	$(BIN)/python benchmarks/peers.py $(ARGS)
	$(BIN)/python benchmarks/gossip.py

bench-overhead: setup
	$(BIN)/python benchmarks/overhead.py $(ARGS)

bench-checks: setup
	$(BIN)/python benchmarks/checks.py $(ARGS)

bench-checks-cuda: setup $(CUDA_ENV)/stand-in/libcuda.so.1
	TEST_CUDA_ENV=$(CUDA_ENV) $(BIN)/python benchmarks/checks.py --cuda $(ARGS)

bench-wrong-training: setup
	$(BIN)/python benchmarks/wrong_training.py $(ARGS)

bench-slowdowns: setup $(CUDA_ENV)/stand-in/libcuda.so.1
	$(BIN)/python benchmarks/slowdowns.py $(ARGS)
	$(BIN)/python benchmarks/slowdowns.py --cuda $(CUDA_ENV) $(ARGS)
	$(BIN)/python benchmarks/step_timing.py

bench-recorder: setup $(CUDA_ENV)/stand-in/libcuda.so.1
	TEST_CUDA_ENV=$(CUDA_ENV) $(BIN)/python benchmarks/recorder.py $(ARGS)

bench-latency: setup
	$(BIN)/python benchmarks/latency.py $(ARGS)

bench-restarts: setup
	$(BIN)/python benchmarks/restarts.py $(ARGS)
	$(BIN)/python benchmarks/retries.py

bench-goodput: setup $(PEERS_ENV)/stand-in/libcuda.so.1
	$(BIN)/python benchmarks/goodput.py --env $(PEERS_ENV) $(ARGS)

bench-saves: setup $(CUDA_ENV)/stand-in/libcuda.so.1
	TEST_CUDA_ENV=$(CUDA_ENV) $(BIN)/python benchmarks/saves.py $(ARGS)

setup: $(VENV)/.installed

$(VENV)/.dev: pyproject.toml $(wildcard install/*.*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.installed: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable '.[dev-torch,stacks]'
	touch $@

$(VENV)/.launchers: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev-torch,launchers]'
	touch $@

tests/grafana/node_modules/.package-lock.json: tests/grafana/package-lock.json
	npm ci --prefix tests/grafana --ignore-scripts --no-audit --no-fund

$(TOOLS)/.installed: tests/platforms/tools.txt
	micromamba create --yes --quiet --prefix $(abspath $(TOOLS)) --channel conda-forge --file $<
	touch $@

$(PLATFORMS_ENV)/.installed: tests/platforms/requirements.txt
	$(PYTHON) -m venv $(PLATFORMS_ENV)
	$(PLATFORMS_ENV)/bin/pip install --quiet --requirement $< --editable .
	touch $@

.platforms/python%/bin/python:
	micromamba create --yes --quiet --prefix $(abspath .platforms/python$*) --channel conda-forge \
	  $(if $(filter %t,$*),python-freethreading=$(*:t=),python=$*)

.platforms/openmpi:
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge 'openmpi>=5'

.platforms/debian-11/.installed:
	rm -rf $(@D)
	debootstrap --variant=minbase --merged-usr --include=systemd bullseye $(@D)
	touch $@

# NVRx's wheel asks for glibc 2.39, but only for a profiler that is not used here.
# lm-resiliency has a folder of its own, because torchrun imports it wherever it is installed.
$(PEERS_ENV)/.installed: benchmarks/goodput_requirements.txt | .platforms/python3.12/bin/python
	.platforms/python3.12/bin/python -m venv --clear $(PEERS_ENV)
	$(PEERS_ENV)/bin/pip install --quiet --requirement $<
	$(PEERS_ENV)/bin/pip install --quiet --no-deps --platform manylinux_2_39_$$(uname -m) \
	  --target $(PEERS_ENV)/lib/python3.12/site-packages nvidia-resiliency-ext==0.7.0
	$(PEERS_ENV)/bin/pip install --quiet --no-deps --target $(PEERS_ENV)/lm-resiliency lm-resiliency==0.2.0
	touch $@

$(CUDA_ENV)/.installed:
	$(PYTHON) -m venv $(CUDA_ENV)
	$(CUDA_ENV)/bin/pip install --quiet --no-compile torch==$(TORCH) numpy
	touch $@

$(addsuffix /stand-in/libcuda.so.1,$(CUDA_ENV) $(PEERS_ENV)): %/stand-in/libcuda.so.1: %/.installed $(wildcard tests/stand_in_gpu/*)
	tests/stand_in_gpu/build $*/bin/python $(@D)
