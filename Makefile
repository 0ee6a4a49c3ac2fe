PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTHON ?= python3.14
# Quick, with no need of torch, and through every part that leans on the standard library.
NEWEST_TESTS := tests/calibration_jobs/data tests/calibration_jobs/fit/test_job.py \
	tests/models/io tests/models/bundle/test_bundle.py tests/models/test_predictor.py \
	$(patsubst %,tests/service/%.py,jobs/test_jobs base/test_keys api/test_predict) tests/release/test_served.py

.PHONY: demo test test-newest lint format install

demo: $(VENV)/.demo
	$(BIN)/laplace-serve demo $(DEMO_OPTIONS)

test: install
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(PYTEST_OPTIONS)

test-newest: .venv-newest/.ready
	.venv-newest/bin/pytest -n auto --maxprocesses 4 --dist loadfile $(NEWEST_TESTS) $(PYTEST_OPTIONS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tests/lint_imports.py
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

.venv-newest/.ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --editable ".[parquet]" httpx hypothesis psutil pytest-xdist "scikit-learn<1.10"
	touch $@

# Each stamp is named after the extra that it installs.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[$*]"
	touch $@
