PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-huge test-long gpu lint docs wheel bench

demo: .venv/ready
	$(BIN)/headway compare digits

test: .venv/ready
	$(BIN)/pytest -n 2 --dist worksteal

test-huge: .venv/ready
	$(BIN)/pytest -m huge

test-long: .venv/ready
	$(BIN)/pytest -n auto --long -k triton

# Installs nothing: it needs torch, Triton, Numba, pytest, pytest-xdist and Hypothesis.
gpu:
	PYTHONPATH="$(CURDIR)/src" $(PYTHON) -m pytest --gpu -n logical --maxprocesses 12 --dist worksteal tests/test_*.py
	PYTHONPATH="$(CURDIR)/src" $(PYTHON) benchmarks/gpu.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/ready
	$(BIN)/mkdocs build

wheel: .venv/ready
	$(BIN)/python tests/check_wheel.py

bench: .venv/ready
	$(BIN)/headway bench

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
