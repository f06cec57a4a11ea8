PYTHON ?= python3
BIN := .venv/bin
# Two workers, each taking whole files in the order that tests/conftest.py gives them.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: help demo test test-fast test-lowest lint docs bench gpu figures

help:  ## list these tasks
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

demo: .venv/.installed  ## train stock, compressed and guarded networks on clean and spoiled images, with a report
	$(BIN)/trimnorm sweep quickstart

test: .venv/.installed-dev lint docs  ## everything that CI runs
	$(PYTEST) --durations 10

test-fast: .venv/.installed-dev lint  ## the same without the slow tests: other processes, compilers, Triton
	$(PYTEST) -m "not slow"

# Each ">=" above the dev extra becomes "==". The tests' own tools come in whatever version fits;
# the ml_dtypes that fits that NumPy lacks the unsigned float8.
test-lowest:  ## the fast tests on the lowest versions that pyproject.toml allows, in build/lowest
	$(PYTHON) -m venv build/lowest
	build/lowest/bin/pip install --quiet --editable '.[ray]' pytest hypothesis ml_dtypes onnxscript \
		onnxruntime lightning transformers accelerate peft torchao kubernetes-validate markdown-it-py \
		$$(sed '/^dev =/q' pyproject.toml | grep -o '[a-z][a-z0-9-]*>=[0-9.]*' \
		| grep -v hatchling | tr '>' =)
	OMP_NUM_THREADS=1 build/lowest/bin/pytest -q -m "not slow" -k "not unsigned_float8"

lint: .venv/.installed-dev  ## ruff, mypy and the order of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev  ## build the manual into build/site
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: .venv/.installed  ## the whole benchmark on the CPU
	$(BIN)/trimnorm bench --device cpu --part speed --rounds 7 --json results/bench-cpu.json
	$(BIN)/trimnorm bench --device cpu --part compress --rounds 5 --json results/compression/steps.json

gpu: .venv/.installed-dev  ## the kernels' tests and the whole benchmark on a GPU
	$(BIN)/python -c "import torch, sys; sys.exit(0 if torch.cuda.is_available() else 'no GPU')"
	$(BIN)/pytest -q tests/kernels tests/layers tests/compression
	$(BIN)/trimnorm bench --device cuda --part all --json results/bench-cuda.json

figures: .venv/.installed  ## redraw the docs' figures from results/
	$(BIN)/python scripts/draw_memory.py
	$(BIN)/python scripts/draw_speed.py
	$(BIN)/python scripts/draw_findings.py
	$(BIN)/python scripts/draw_guard.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed
