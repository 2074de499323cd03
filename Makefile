# Each target makes the virtual environment it needs, from this interpreter.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv
INSTALL = -m pip install --quiet -c requirements-lock.txt torch==2.13.0 -e .

GPU_BENCHMARKS := gpu_clock fsdp_overhead compile_cache
COSTS := step_cost framework_cost start_cost report_cost monitor_cost store_cost cluster_cost \
	fleet_cost view_cost page_cost explain_cost long_run flop_counts fsdp_overhead
GAINS := compile_cache warm_up sharding_plan fail_fast publish_cost win_back advice stragglers
benchmarks = @set -e; for name in $(2); do echo "== $$name"; $(1) benchmarks/$$name.py; done

# `make test-gpu PYTHON=python3` uses that interpreter as it is, and installs nothing.
ifeq ($(origin PYTHON),command line)
GPU_PYTHON := $(PYTHON)
else
GPU_PYTHON := $(DEV)/bin/python
test-gpu: $(DEV)/ready
endif

.DEFAULT_GOAL := test
.PHONY: demo test lint test-gpu test-torch bench bench-gains chaos

demo: $(DEMO)/ready
	@$(DEMO)/bin/python examples/demo.py

test: $(DEV)/ready
	@$(DEV)/bin/python -m compileall -q ettprobe
	$(DEV)/bin/python -m pytest -n 2 --dist loadfile -m "not gpu"

lint: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

test-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(GPU_PYTHON) -m pytest -m gpu tests/gpu
	$(call benchmarks,$(GPU_PYTHON),$(GPU_BENCHMARKS))

# The tests of the hooks on another torch: `make test-torch TORCH=2.11.0`. TorchRec's are skipped.
TORCH ?= 2.14.1
test-torch:
	$(PYTHON) -m venv .venv-torch-$(TORCH)
	.venv-torch-$(TORCH)/bin/python -m pip install --quiet torch==$(TORCH) -e . \
		accelerate grain hypothesis lightning pytest pytest-timeout pytest-xdist torchdata transformers
	CI= .venv-torch-$(TORCH)/bin/python -m pytest -n 2 --dist loadfile \
		tests/hooks tests/trainers tests/frameworks tests/flops

bench: $(DEV)/ready
	@$(DEV)/bin/python -m compileall -q ettprobe
	$(call benchmarks,$(DEV)/bin/python,$(COSTS))

bench-gains: $(DEV)/ready
	$(call benchmarks,$(DEV)/bin/python,$(GAINS))

chaos: $(DEV)/ready
	$(DEV)/bin/python benchmarks/chaos_rounds.py --rounds 200
	$(DEV)/bin/python benchmarks/checkpoint_kills.py --kills 200
	$(DEV)/bin/python tests/chaos/fuzz.py 0 500

$(DEMO)/ready: pyproject.toml requirements-lock.txt
	@echo "Installing PyTorch and ettprobe into $(DEMO)"
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python $(INSTALL)
	@touch $@

$(DEV)/ready: pyproject.toml requirements-lock.txt requirements-dev.txt
	@echo "Installing PyTorch, ettprobe and the test tools into $(DEV)"
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python $(INSTALL) -r requirements-dev.txt
	$(DEV)/bin/python -m pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	@touch $@
