PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without npm, the test of the dashboards against Grafana's schema skips.
GRAFANA_SCHEMA := $(if $(shell command -v npm),tests/grafana/node_modules/.package-lock.json)

.PHONY: demo test lint simulate bench bench-overhead bench-latency bench-scale bench-daemons setup

demo: setup
	$(BIN)/meshdog demo $(ARGS)

test: $(VENV)/.launchers $(GRAFANA_SCHEMA)
	$(BIN)/python -m compileall -q watchdog collectors tests
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: setup
	PYTHONPATH=tests $(BIN)/python -m simulator $(ARGS)

bench-scale: setup
	$(BIN)/python benchmarks/scale.py $(ARGS)

bench-daemons: setup
	$(BIN)/python benchmarks/daemons.py $(ARGS)

bench: setup
	$(BIN)/python benchmarks/peers.py $(ARGS)
	$(BIN)/python benchmarks/gossip.py

bench-overhead: setup
	$(BIN)/python benchmarks/overhead.py $(ARGS)

bench-latency: setup
	$(BIN)/python benchmarks/latency.py $(ARGS)

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml install/meshdog.pth install/_meshdog_finder.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[torch,stacks,dev]'
	touch $@

$(VENV)/.launchers: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[torch,launchers]'
	touch $@

tests/grafana/node_modules/.package-lock.json: tests/grafana/package-lock.json
	npm ci --prefix tests/grafana --ignore-scripts --no-audit --no-fund
