PYTHON ?= python3
BIN := .venv/bin
# PyG, once imported, takes part in every compilation, so its tests get a process of their own.
GRAPHS := tests/poptorch_geometric
PYTEST := $(BIN)/python -m pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal --ignore=$(GRAPHS)
# These are all long, and get processes of their own because frameworks change global state.
FRAMEWORKS := tests/frameworks

.PHONY: setup demo test test-long test-all bench docs lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/python examples/digits.py

# ONNX's node cases are all long, and merely collecting them is slow.
test: setup
	$(PYTEST) -m "not long" --ignore=tests/abele/onnx/test_node_cases.py --ignore=$(FRAMEWORKS)
	$(BIN)/python -m pytest -q -m "not long" $(GRAPHS)

test-long: setup
	$(PYTEST) -m long --ignore=$(FRAMEWORKS)
	$(PYTEST) $(FRAMEWORKS)
	$(BIN)/python -m pytest -q -m long $(GRAPHS)

test-all: test test-long

bench: setup
	$(BIN)/python benchmarks/train.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/dynamo.py
	$(BIN)/python benchmarks/frameworks.py
	$(BIN)/python benchmarks/cliffs.py
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/infer.py $(if $(MINILM),--minilm "$(MINILM)")
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/parallel.py
	$(BIN)/python benchmarks/ddp.py
	$(BIN)/python benchmarks/costs.py

docs: setup
	$(BIN)/mkdocs build --strict

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports --no-logo
