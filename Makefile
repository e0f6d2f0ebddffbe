PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-slow lint gpu gpu-wheels

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "keeptune needs Python 3.11+. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/keeptune demo

test: $(READY)
	$(PYTEST) -m 'not slow and not real_model'

test-slow: $(READY)
	$(PYTEST) -m 'slow or real_model'

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# `gpu` downloads nothing. It runs on .venv if there is one, and otherwise on the machine's own Python and
# torch, with the wheels that `gpu-wheels` has left in .whl for what a GPU image lacks.
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_RUN := PYTHONPATH=src:.whl/site HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 timeout --kill-after 5
TEST_SECONDS ?= 140
BENCHMARK_SECONDS ?= 310
RESULTS ?= build/gpu
WHEELS ?= annotated-types datasets dill et-xmlfile ijson multiprocess openpyxl peft pydantic pydantic-core \
	tomli-w trl typing-inspection webencodings
WHEELS_FOR ?= 3.12

gpu:
	$(if $(wildcard .whl/*.whl),$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-compile \
		--upgrade --target .whl/site .whl/*.whl)
	$(GPU_RUN) $(TEST_SECONDS) $(GPU_PYTHON) -m pytest tests/test_gpu.py -k 'not rehearsed' --junit-xml $(RESULTS)/gpu-tests.xml; \
	tested=$$?; $(GPU_RUN) $(BENCHMARK_SECONDS) $(GPU_PYTHON) benchmarks/gpu.py --results $(RESULTS) && exit $$tested

gpu-wheels:
	rm -rf .whl
	$(GPU_PYTHON) -m pip wheel --quiet --no-deps --wheel-dir .whl .
	$(GPU_PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint constraints.txt --dest .whl \
		--python-version $(WHEELS_FOR) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 $(WHEELS)
