PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: install install-cuda run test test-gpu lint proto

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

install-cuda: install
	$(BIN)/pip install --editable '.[dev,cuda]'

run: install
	$(BIN)/launcher --model-id $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

test-gpu: install-cuda
	$(BIN)/pytest kernels/tests shard_server/tests integration-tests/test_gpu.py $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: install
	$(BIN)/python -m grpc_tools.protoc --proto_path=outrider_proto=proto \
		--python_out=proto --pyi_out=proto --grpc_python_out=proto proto/generate.proto
