PYTHON ?= python3
VENV ?= .venv
# The CUDA extra, cu12 or cu13. The tests need it even without a GPU, to compile kernels to PTX.
CUDA ?= $(if $(filter Linux,$(shell uname)),cu12)
PYTEST_ARGS ?=
BENCH_ARGS ?=

BIN = $(VENV)/bin
comma = ,

.PHONY: demo test lint bench gpu

demo: $(VENV)/.with-test
	$(BIN)/python examples/embedding_gradient.py

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -n auto $(PYTEST_ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.with-bench
	$(BIN)/python -m bench $(BENCH_ARGS)

gpu: $(VENV)/.with-test
	$(BIN)/python -m bench.gpu_runner $(BENCH_ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*$(if $(CUDA),$(comma)$(CUDA))]'
	touch $@
