PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# pip compiles what it installs, but not an editable package, and every stage starts a new interpreter.
COMPILE := $(BIN)/python -m compileall -q airflow_plugin
PYTEST := $(BIN)/python -m pytest
CORE_TESTS := tests --ignore tests/scheduler --ignore tests/cluster --ignore tests/release

.PHONY: tool-litert-torch tool-executorch tool-timm tool-llama.cpp
.PHONY: install demo ui lint test test-quick test-core test-scheduler test-extended test-cluster test-release benchmark docs cluster

.venv/.created:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

.venv/.demo: .venv/.created pyproject.toml constraints.txt
	$(INSTALL) --editable ".[demo]"
	$(COMPILE)
	touch $@

.venv/.everything: .venv/.created pyproject.toml constraints.txt airflow_plugin/core/base/tools.py
	$(INSTALL) --editable ".[demo,hub,arm,micro,ssh,mlflow]" --group dev
	$(COMPILE)
	$(BIN)/quantgate install-tool tosa
	touch .venv/.demo $@

.venv/.cluster: .venv/.everything
	$(INSTALL) --group cluster
	npm install --silent --no-audit --no-fund --prefix .venv/azurite azurite@3.35.0
	touch $@

install: .venv/.everything

demo: .venv/.demo
	@$(BIN)/quantgate demo

ui: install
	@$(BIN)/quantgate ui $(if $(PORT),--port $(PORT))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: test-scheduler test-core

test-quick: install
	$(PYTEST) $(CORE_TESTS) -m "not slow"

test-core: install
	$(PYTEST) $(CORE_TESTS) -m "not extended"

test-scheduler: install
	$(PYTEST) tests/scheduler

tool-litert-torch tool-executorch tool-timm tool-llama.cpp: install
	$(BIN)/quantgate install-tool $(@:tool-%=%)

test-extended: tool-litert-torch tool-executorch tool-timm
	$(PYTEST) tests/core/backends -m extended --timeout 1800

# Needs PostgreSQL, redis-server, weed, docker-compose and npm on this machine: see docs/developing.md.
test-cluster: .venv/.cluster
	$(PYTEST) tests/cluster

test-release: install
	$(PYTEST) tests/release

benchmark: install
	$(COMPILE)
	$(BIN)/python -m benchmarks $(ONLY)

docs: install
	$(BIN)/python docs/write_reference.py

.env:
	$(PYTHON) docker/write_secrets.py $@

cluster: .env
	docker compose up --build --detach
	@echo "Airflow is starting at http://127.0.0.1:8080. The user is admin, and the password is ADMIN_PASSWORD in .env."
