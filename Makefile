PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-huge lint bench

demo: .venv/ready
	$(BIN)/headway compare digits

test: .venv/ready
	$(BIN)/pytest

test-huge: .venv/ready
	$(BIN)/pytest -m huge

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/headway bench

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
