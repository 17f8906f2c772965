PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint resnet18 speech docs bench

demo: .venv/has-dev
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest --numprocesses auto --quiet

test-slow: .venv/has-dev
	$(BIN)/pytest --numprocesses auto --quiet -m slow

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

resnet18: .venv/has-examples
	$(BIN)/python examples/resnet18.py

speech: .venv/has-examples
	$(BIN)/python examples/speech.py

docs: .venv/has-dev
	$(BIN)/python docs/generate_ops.py

bench: .venv/has-bench
	$(BIN)/python benchmarks/peak.py
	$(BIN)/python benchmarks/race.py networks

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the package with one extra, again whenever its requirements change.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
