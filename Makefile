PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
NPM_INSTALL := npm install --silent --no-audit --no-fund --no-package-lock

.PHONY: demo test lint conformance bench

demo: .venv-demo/ready
	@.venv-demo/bin/python examples/company.py $(PORT)

test: .venv/ready
	$(BIN)/pytest -q

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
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

.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[bench]'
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
