PYTHON ?= python$(file < .python-version)
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint install kafka

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/blockmark demo --model HuggingFaceTB/SmolLM2-135M-Instruct

kafka: install
	$(BIN)/python -m dev.local_kafka

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile
