PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PARALLEL := --dist loadgroup --no-loadscope-reorder

.PHONY: setup demo lint quick test soak benchmark gpu-check

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[deepspeed,dev]'
	touch $@

demo: $(READY)
	$(BIN)/python launch/sweep.py --grid demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

quick: lint
	$(BIN)/pytest $(PARALLEL) --numprocesses 2 -m 'not slow'

test: lint
	$(BIN)/pytest $(PARALLEL) --numprocesses 3

soak: $(READY)
	$(BIN)/pytest -m soak --kills 100 --soak --timeout 0

benchmark: $(READY)
	$(BIN)/python -m benchmarks

gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check
