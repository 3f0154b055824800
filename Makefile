VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

# The version in .python-version comes first, because it can run Ray. The second look is from
# outside this folder, where that file cannot make pyenv refuse a version that it does have.
CANDIDATES = $(or $(PYTHON),python$(shell cat .python-version) python3 python3.15)
IF_NEW_ENOUGH := -c 'import sys; sys.version_info < (3, 14) or print(sys.executable)' 2>/dev/null
FOUND = $(shell for folder in . /; do for python in $(CANDIDATES); do \
	(cd $$folder && $$python $(IF_NEW_ENOUGH)) | grep . && exit; done; done)
TOO_OLD = headway needs Python 3.14 or later; install it, or name it as in make PYTHON=/path/to/python
# An environment that an older Python made is of no use, and is made again.
STALE := $(if $(shell $(BIN)/python $(IF_NEW_ENOUGH)),,stale)

.PHONY: demo test test-quick test-huge test-long gpu lint docs wheel bench lock stale

demo: $(VENV)/has-lab
	$(BIN)/headway compare digits

test: $(VENV)/has-test
	$(PYTEST)

test-quick: $(VENV)/has-test
	$(PYTEST) --quick --ignore tests/frameworks

test-huge: $(VENV)/has-test
	$(BIN)/pytest -m huge

test-long: $(VENV)/has-test
	$(BIN)/pytest -n auto --long -k "triton or launcher"

# Installs nothing: it needs torch, Triton, Numba, pytest, pytest-xdist and Hypothesis.
gpu:
	PYTHONPATH="$(CURDIR)/src" $(or $(PYTHON),python3) -m pytest --gpu -n logical --maxprocesses 12 --dist worksteal tests/rules tests/engines tests/optim
	PYTHONPATH="$(CURDIR)/src" $(or $(PYTHON),python3) benchmarks/gpu.py

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build

wheel: $(VENV)/has-test
	$(BIN)/python tests/check_wheel.py

bench: $(VENV)/has-lab
	$(BIN)/headway bench

lock: $(VENV)/has-pip
	$(PIP) --group lock
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --upgrade --quiet \
		--python-version $(shell cat .python-version) --no-annotate \
		--custom-compile-command 'make lock' --output-file constraints.txt

$(VENV)/pyvenv.cfg: $(STALE)
	$(or $(FOUND),$(error $(TOO_OLD))) -m venv --clear $(VENV)

$(VENV)/has-pip: $(VENV)/pyvenv.cfg constraints.txt
	$(PIP) pip
	@touch $@

$(VENV)/has-lab: $(VENV)/has-pip pyproject.toml
	$(PIP) --build-constraint constraints.txt --editable '.[lab]'
	@touch $@

$(VENV)/has-test $(VENV)/has-lint $(VENV)/has-docs: $(VENV)/has-%: $(VENV)/has-pip pyproject.toml
	$(PIP) --build-constraint constraints.txt --editable '.[jax,ray,triton]' --group $*
	@touch $@
