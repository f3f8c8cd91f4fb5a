PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all test-accelerator test-lowest notebooks lint docs plan bench bench-islands soak

demo: $(VENV)/.installed
	$(BIN)/decentjax demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-all: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal
	TEST_OPTIMIZED=1 $(BIN)/pytest -q -n 2 --dist worksteal -m optimized

# For one GPU or TPU. It installs nothing: name the Python whose JAX sees the device, as PYTHON.
test-accelerator:
	$(PYTHON) -m tests.accelerator

# A smoke test of the lowest versions that pyproject.toml allows. pip can't pick those.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet uv pytest
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct -e .
	.venv-lowest/bin/pytest -q tests/test_dependencies.py

# Runs the notebooks in place, among Colab's packages and starting without decentjax.
notebooks:
	python3.13 -m venv --clear .venv-colab
	.venv-colab/bin/pip install --quiet -r notebooks/colab.txt
	PATH="$(abspath .venv-colab/bin):$$PATH" python notebooks/run.py notebooks/*.ipynb

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes site/. A broken link, or a docstring that names a wrong argument, fails it.
docs: $(VENV)/.installed-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

plan: $(VENV)/cuda
	$(BIN)/python -m benchmarks.h100

# Only to compile for GPUs, so it stays off Python's path.
$(VENV)/cuda: | $(VENV)/.installed
	version=$$($(BIN)/python -c "import jax; print(jax.__version__)") && $(BIN)/pip install --quiet \
		--no-deps --target $@ jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12

bench: $(VENV)/torchft
	$(BIN)/pip install --quiet --no-deps grab-sampler==0.1.3
	$(BIN)/python -m benchmarks.speed $(SECTIONS)

bench-islands: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.islands.quality --store directory
	$(BIN)/python -m benchmarks.islands.quality --store s3
	$(BIN)/python -m benchmarks.islands.costs

# In a folder of its own, since it needs an older protobuf than the rest.
$(VENV)/torchft: | $(VENV)/.installed-bench
	$(BIN)/pip install --quiet --target $@ "opentelemetry-sdk==1.39.*" "opentelemetry-exporter-otlp-proto-http==1.39.*"
	$(BIN)/pip install --quiet --target $@ --no-deps torchft==0.2.0

soak: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python -m benchmarks.islands.soak --store directory
	$(BIN)/python -m benchmarks.islands.soak --store s3

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@
