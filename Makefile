PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
DEMO := models/SmolLM2-135M-Instruct-JQ4

# The tests start Python dozens of times, and each start would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test lint

demo: $(VENV)/.runtime
	test -d $(DEMO) || $(BIN)/mlxq quantize --model HuggingFaceTB/SmolLM2-135M-Instruct --format jq4 --output $(DEMO)
	$(BIN)/mlxq generate --model $(DEMO) --prompt "What is the capital of France?"

dev: $(VENV)/.dev

# There is a worker for each core already, so their own threads would only get in the way.
test: $(VENV)/.dev
	MLXQ_THREADS=2 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --no-compile --editable '.[dev,vision]'
	touch $@
