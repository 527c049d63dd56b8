PYTHON ?= python3
VENV ?= .venv
# The extra for this machine's GPU, if it has one. CUDA 13 needs driver 580 and compute capability 7.5.
GPU := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F ', ' '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cu13" : "cu12"; exit }')
# The tests need an extra even without a GPU, to compile kernels to PTX.
CUDA ?= $(or $(GPU),$(if $(filter Linux,$(shell uname)),cu13))
PYTEST_ARGS ?=
BENCH_ARGS ?=

BIN = $(VENV)/bin
# The virtual GPU needs PyTorch's CUDA 13 build, in one release, and so has an environment of its own.
VGPU_VENV = $(VENV)-vgpu
VGPU = tools/vgpu/run

# What each target installs.
EXTRAS_demo = $(if $(GPU),$(CUDA))
EXTRAS_test = test $(CUDA) $(if $(GPU),test-$(CUDA))
EXTRAS_lint = lint
EXTRAS_bench = bench $(if $(GPU),$(CUDA))

comma = ,
space = $() $()
requirement = '.$(if $(strip $1),[$(subst $(space),$(comma),$(strip $1))])'
installed = $(VENV)/.with-$(subst $(space),+,$(strip segred $(EXTRAS_$1)))

.PHONY: demo test lint bench gpu vgpu

demo: $(call installed,demo)
	$(BIN)/python examples/embedding_gradient.py

test: $(call installed,test)
	$(BIN)/python -m pytest -n auto $(PYTEST_ARGS)

lint: $(call installed,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(call installed,bench)
	$(BIN)/python -m bench $(BENCH_ARGS)

gpu: $(call installed,test)
	$(BIN)/python -m bench.gpu_runner $(BENCH_ARGS)

vgpu: $(VGPU_VENV)/.installed
	$(VGPU) $(VGPU_VENV)/bin/python -m pytest -q -n auto tools/vgpu/selftest.py
	$(VGPU) --torch --devices 2 $(VGPU_VENV)/bin/python -m pytest -q tools/vgpu/selftest_torch.py
	$(VGPU) --torch --devices 2 --async-streams --check-fences $(VGPU_VENV)/bin/python -m pytest -n auto \
		-m 'cuda and not jax and not cupy' --require-cuda $(PYTEST_ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable $(call requirement,$(filter-out segred,$(subst +, ,$*)))
	touch $@

$(VGPU_VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VGPU_VENV)
	$(VGPU_VENV)/bin/python -m pip install --quiet --editable '.[vgpu,cu13]'
	touch $@
