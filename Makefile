PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTHON ?= python3.14
# The tests start hundreds of processes, and without bytecode each would compile all that it imports.
export PYTHONDONTWRITEBYTECODE :=
PYTEST := pytest -n auto --maxprocesses 4 --dist loadfile
IMAGE_TESTS := tests/deployment/test_image.py
# Quick, with no need of torch, and through every part that leans on the standard library.
NEWEST_TESTS := tests/calibration_jobs/data tests/calibration_jobs/fitting/test_job.py \
	tests/models/io tests/models/bundle/test_bundle.py tests/models/test_predictor.py \
	$(patsubst %,tests/service/%.py,jobs/test_jobs base/test_keys api/test_predict) tests/release/test_served.py \
	--ignore tests/calibration_jobs/data/test_object_store.py

# Some of every layer, in about a minute on two cores.
FAST_TESTS := tests/test_docs.py tests/cli/test_activate.py \
	$(addprefix tests/models/,bundle io test_predictor.py head/test_posteriors.py \
		head/test_conformal.py images/test_decoding.py engines/test_pipeline.py) \
	$(addprefix tests/calibration_jobs/,data/test_folders.py data/test_labels.py \
		sources/test_onnx_source.py cluster/test_parts.py fitting/test_job.py fitting/test_head.py \
		evaluation/test_job.py training/test_arguments.py) \
	$(addprefix tests/service/,base/test_keys.py registry/test_watcher.py \
		inference/test_scheduler.py monitoring/test_drift_route.py jobs/test_jobs.py \
		http/test_limits.py api/test_predict.py api/test_oip.py server/test_app.py)
# Those of them that need no torch, Ray or browser. Docs and archives lean on no dependency.
LOWEST_TESTS := $(filter-out %/test_docs.py %/test_posteriors.py %/test_onnx_source.py %/test_parts.py \
	%/evaluation/test_job.py %/test_arguments.py,$(FAST_TESTS)) --ignore tests/models/io/test_archives.py
TEST_TOOLS := --editable ".[parquet,heic,codecs]" hypothesis psutil pytest-xdist "scikit-learn<1.10"

.PHONY: demo test test-fast test-image test-newest test-lowest lint format install image-base

demo: $(VENV)/.demo
	$(BIN)/laplace-serve demo $(DEMO_OPTIONS)

test: install
	$(BIN)/$(PYTEST) --ignore $(IMAGE_TESTS) $(PYTEST_OPTIONS)

test-fast: $(VENV)/.dev
	$(BIN)/$(PYTEST) $(FAST_TESTS) $(PYTEST_OPTIONS)

# Needs root, and so leaves no cache in the checkout.
test-image: $(VENV)/.dev image-base
	$(BIN)/python -B -m pytest -p no:cacheprovider $(IMAGE_TESTS) $(PYTEST_OPTIONS)

test-newest: .venv-newest/.ready
	.venv-newest/bin/$(PYTEST) $(NEWEST_TESTS) $(PYTEST_OPTIONS)

test-lowest: .venv-lowest/.ready
	.venv-lowest/bin/$(PYTEST) $(LOWEST_TESTS) $(PYTEST_OPTIONS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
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
	$(@D)/bin/pip install --no-compile --requirement $<
	touch $@

.venv-newest/.ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile $(TEST_TOOLS)
	touch $@

.venv-lowest/.ready: pyproject.toml | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python 3.11 $(@D)
	$(BIN)/uv pip compile --quiet --python $(@D) --resolution lowest-direct $< >$(@D)/lowest.txt
	$(BIN)/uv pip install --quiet --python $(@D) --constraint $(@D)/lowest.txt $(TEST_TOOLS)
	touch $@

# Stands in for Python's image and for the package index, so that a build needs no registry.
image-base: .image-base/rootfs.tar .image-base/.wheels

.image-base/rootfs.tar:
	mkdir -p $(@D)
	mmdebstrap --quiet --variant=essential \
		--include=libstdc++6,python3-pip,python3-venv,python-is-python3 bookworm $(@D)/partial.tar
	mv $(@D)/partial.tar $@

.image-base/.wheels: pyproject.toml | $(VENV)/.dev
	$(BIN)/pip download --dest $(@D)/wheels --python-version 3.11 --only-binary :all: ".[s3]" hatchling
	touch $@

# Each stamp is named after the extra that it installs. Most of what that brings is never imported,
# so it is compiled on first use.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --no-compile --editable ".[$*]"
	touch $@
