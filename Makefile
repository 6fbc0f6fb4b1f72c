PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint pytest install

demo: install
	$(BIN)/fedasr audit --corpus demo-pairs --model openai/whisper-tiny --out results/demo

test: lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# A few tests take minutes, so an idle worker takes over what waits behind them.
pytest: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
