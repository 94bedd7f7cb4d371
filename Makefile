PYTHON ?= python$(file < .python-version)
VENV := .venv
BIN := $(VENV)/bin
VLLM := .cache/vllm-env

.PHONY: demo test test-vllm test-llama lint install install-vllm kafka

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

install-vllm: $(VLLM)/.installed

$(VLLM)/.installed: $(VENV)/.installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VLLM)
	$(BIN)/uv pip install --quiet --python $(VLLM)/bin/python --editable '.[vllm,testing]' --editable dev/vllm_on_cpu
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

test-vllm: install-vllm
	$(VLLM)/bin/python -m pytest tests/engines/test_vllm_*.py

# llama.cpp is compiled here. Its C++ is left unoptimised, which shortens that.
test-llama: install
	CMAKE_ARGS='-DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0' \
		$(BIN)/uv pip install --quiet --python $(BIN)/python llama-cpp-python gguf
	$(BIN)/pytest tests/engines/test_llama_cpp.py
