PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint format install

demo: $(VENV)/.demo
	$(BIN)/laplace-serve demo $(DEMO_OPTIONS)

test: install
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(PYTEST_OPTIONS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: $(VENV)/.dev .venv-clients/.ready

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# kserve's pins conflict with the project's own environment.
.venv-clients/.ready: tests/clients/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --requirement $<
	touch $@

# Each stamp is named after the extra that it installs.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[$*]"
	touch $@
