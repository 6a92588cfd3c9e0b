PYTHON ?= python3
# The torch that the figures were measured with. labrig itself accepts a range: see pyproject.toml.
TORCH ?= torch==2.13.0
BIN := .venv/bin

# The tests start many processes, which should not each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test lint pytest

quickstart: .venv/installed
	$(BIN)/labrig train experiments/quickstart.yaml

test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Many tests wait for processes of their own, so three at a time keep two cores busy.
pytest: .venv/installed-dev
	$(BIN)/pytest -n 3 --dist loadgroup

.venv/installed-torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)"
	touch $@

.venv/installed: pyproject.toml | .venv/installed-torch
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
