PYTHON ?= python3
PORT ?= 8000
# The tests spend much of their time waiting for other processes, so two run on each core.
JOBS ?= $(shell $(PYTHON) -c 'import os; print(min(2 * os.cpu_count(), 16))')
BIN := .venv/bin
NPM_INSTALL := npm install --silent --no-audit --no-fund --no-package-lock
# Prints each dependency in pyproject.toml, pinned to the lowest version that it allows.
FLOORS := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*(each.replace(">=", "==") for each in project["dependencies"]), sep="\n")
# The tests of what only Windows has, and those of other parts whose code differs there.
ON_WINDOWS := tests/windows tests/transports/test_stdio.py tests/cluster/test_store.py \
	-k 'not test_store or sqlite and not forked and not private'

.PHONY: demo test test-slow test-windows floors lint conformance bench

demo: .venv-demo/ready
	@.venv-demo/bin/python examples/company.py $(PORT)

# The tests start many processes, and without cached bytecode each would compile mcpipe again.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses $(JOBS) --dist worksteal

test: .venv/ready
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/ready
	$(PYTEST) -m slow $(ARGS)

test-windows: .wine/ready
	timeout 900 tests/windows/wine/python -B -m pytest -q -p no:cacheprovider $(or $(ARGS),$(ON_WINDOWS))

floors: .venv-floors/ready
	.venv-floors/bin/pytest -q $(patsubst %,tests/registry/test_%.py,tools schemas prompts resources)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports --no-cache

conformance: .venv/ready .node/ready
	$(BIN)/python -m tests.conformance.run

bench: .venv-bench/ready .node/bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv-floors/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/python -c '$(FLOORS)' > .venv-floors/floors.txt
	.venv-floors/bin/pip install --quiet --no-compile --requirement .venv-floors/floors.txt \
		--editable . hypothesis pydantic pytest pytest-trio
	touch $@

.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[bench]'
	touch $@

.wine/ready: pyproject.toml $(wildcard tests/windows/wine/*)
	tests/windows/wine/install $(PYTHON)
	touch $@

.node/bench/ready: benchmarks/package.json benchmarks/servers/typescript.mjs
	mkdir -p .node/bench
	cp $^ .node/bench/
	cd .node/bench && $(NPM_INSTALL)
	touch $@

.node/ready: tests/conformance/package.json
	@node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' || { echo 'This needs Node 22 or newer on PATH.'; exit 1; }
	mkdir -p .node
	cp $< .node/
	cd .node && $(NPM_INSTALL)
	touch $@
