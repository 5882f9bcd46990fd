PYTHON ?= python3
VENV ?= .venv
SERVERS := tests/mcp/third_party/.venv
LISTEN ?= 127.0.0.1:50051
GENERATED ?= service
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# Tests often wait for other processes, so it takes four workers to keep two cores busy.
SUITE := -n 4 --dist worksteal --ignore tests/compat --ignore tests/conformance

.PHONY: help run test servers soak conformance compat lint format proto bench lock

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z]+:.*## /{printf "make %-11s %s\n", $$1, $$2}' Makefile

run: $(VENV)/.run ## Serve policies/ on LISTEN (127.0.0.1:50051)
	@exec $(BIN)/rolegate serve --policies policies --listen $(LISTEN) $(ARGS)

test: $(VENV)/.dev ## Run the tests; ARGS go to pytest
	$(BIN)/pytest $(SUITE) -m "not soak" $(ARGS)

servers: $(SERVERS)/.installed ## Install the PyPI servers that some tests put behind the proxy

soak: $(VENV)/.dev ## Run the long tests: load, restarts, and random tests at full length
	SOAK=1 $(BIN)/pytest $(SUITE) -m "soak or hypothesis" $(ARGS)

conformance: $(VENV)/.dev ## Run the MCP conformance suite through the gateway and the proxy (needs Node.js 22)
	$(BIN)/pytest -n 2 --dist worksteal tests/conformance $(ARGS)

compat: $(VENV)/.dev ## Check the API, names, flags and stored data against the commits in .ci/released
	$(BIN)/pytest -n 2 tests/compat $(ARGS)

lint: $(VENV)/.dev ## Run ruff, mypy, import-linter and buf, and check the generated code
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(MAKE) -s proto GENERATED=$$fresh \
	  && diff -r -x __init__.py -x __pycache__ $$fresh/rolegate/v1 service/rolegate/v1 \
	  || { echo "The generated code has drifted: run make proto"; exit 1; }

format: $(VENV)/.dev ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

proto: $(VENV)/.dev ## Generate service/rolegate/v1 from proto/
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(GENERATED) \
	  --grpc_python_out=$(GENERATED) --mypy_out=quiet:$(GENERATED) \
	  --mypy_grpc_out=quiet:$(GENERATED) proto/rolegate/v1/*.proto

bench: $(VENV)/.dev ## Measure rolegate against its peers; ARGS go to the benchmark
	$(BIN)/python -m tests.bench $(ARGS)

COMPILE = $(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
  --no-emit-package casbin
lock: ## Write the locks in .ci/ again (needs the venv of make test)
	$(COMPILE) pyproject.toml --all-extras --group dev -o .ci/requirements-dev.txt
	$(COMPILE) pyproject.toml -c .ci/requirements-dev.txt -o .ci/requirements-run.txt
	$(COMPILE) .ci/servers.in -o .ci/requirements-servers.txt

# --no-deps keeps out the older `casbin` distribution; see docs/reference/developing.md.
$(VENV)/.run $(VENV)/.dev: $(VENV)/.%: .ci/requirements-%.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rolegate needs Python 3.11 or newer: make PYTHON=python3.11")'
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing $< into $(VENV)"
	@$(BIN)/pip install -qq --no-deps -r $<
	@$(BIN)/pip install -qq --no-deps -e .
	@touch $@

$(SERVERS)/.installed: .ci/requirements-servers.txt
	@$(PYTHON) -m venv --clear $(SERVERS)
	@echo "Installing $< into $(SERVERS)"
	@$(SERVERS)/bin/pip install -qq --no-deps --no-compile -r $<
	@touch $@
