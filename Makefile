PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint pytest install

demo: .venv/bin/fedasr
	$(BIN)/fedasr audit --corpus demo-pairs --model openai/whisper-tiny --out results/demo

test: lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Each worker imports torch and collects all tests, so there are only two. An idle one takes over
# what is queued behind a test of real Flower.
pytest: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses 2 -m slow

install: .venv/installed

# The demo needs none of the tools that the tests do.
.venv/bin/fedasr: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
