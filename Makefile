PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test bench lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/python examples/digits.py

test: setup
	$(BIN)/python -m pytest -q

bench: setup
	$(BIN)/python benchmarks/train.py
	$(BIN)/python benchmarks/infer.py $(if $(MINILM),--minilm "$(MINILM)")
	$(BIN)/python benchmarks/parallel.py
	$(BIN)/python benchmarks/costs.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
