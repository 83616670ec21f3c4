PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
BUILT_FROM := pyproject.toml setup.py $(wildcard kernels/csrc/*)

define install_editable
	$(PYTHON) -m venv .venv
	rm -f kernels/outrider_kernels/cpu/*.so  # a build that fails must leave no old one
	$(BIN)/pip install $(1)
	touch .venv/runnable
endef

.PHONY: install install-cuda run test test-gpu test-other-gpus test-flashinfer test-lm-eval
.PHONY: test-slow test-kills test-soak test-deploy test-installs survey lint proto

install: .venv/installed

# Serving needs none of the tests' libraries.
.venv/runnable: $(BUILT_FROM)
	$(call install_editable,torch==2.13.0 --editable .)

.venv/installed: $(BUILT_FROM)
	$(call install_editable,--editable '.[dev]')
	# TGI's client, for the tests. It asks for an old huggingface-hub, but works with the new.
	$(BIN)/pip install --no-deps text-generation==0.7.0
	# Published chat templates, without what it needs for training.
	$(BIN)/pip install --no-deps trl==1.20.0
	# GPTQ's and AWQ's packers, without what it needs for calibrating.
	$(BIN)/pip install --no-deps auto-round==0.16.1
	# ModelOpt's NVFP4 and MXFP4 packers, likewise.
	$(BIN)/pip install --no-deps nvidia-modelopt==0.49.0
	touch $@

install-cuda: install
	$(BIN)/pip install --editable '.[dev,cuda]'

run: .venv/runnable
	$(BIN)/launcher --model-id $(MODEL) $(ARGS)

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow' $(ARGS)

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

test-gpu: install-cuda
	$(BIN)/pytest kernels/tests shard_server/tests integration-tests/test_gpu.py \
		integration-tests/test_gpu_tasks.py integration-tests/test_gpu_media.py $(ARGS)

# A release that the `cuda` extra allows. The tests' own is newer, and serves only as an interpreter.
TRITON ?= 3.6.0

.venv/triton-%: | install
	$(BIN)/pip install --no-deps --target $@ triton==$*

test-other-gpus: .venv/triton-$(TRITON)
	PYTHONPATH=$< $(BIN)/pytest --noconftest kernels/tests/check_other_gpus.py $(ARGS)

# Both ends of the allowed range, and what pip takes on an index that lacks 0.7.8's dependencies.
FLASHINFERS := $(addprefix .venv/flashinfer-,0.6.18.post1 0.7.6.post1 0.7.8)

.venv/flashinfer-%: | install
	$(BIN)/pip install --no-deps --target $@ flashinfer-python==$* apache-tvm-ffi==0.1.16

test-flashinfer: $(FLASHINFERS)
	for one in $^; do PYTHONPATH=$$one $(BIN)/pytest kernels/tests/check_flashinfer.py || exit; done

test-kills test-soak test-installs: test-%: install
	$(BIN)/pytest -s integration-tests/long/check_$*.py $(ARGS)

# It needs helm, docker-compose, hadolint, shellcheck and kubernetes-validate on the PATH.
test-deploy: install
	$(BIN)/pytest integration-tests/long/check_deploy.py $(ARGS)

# NAMES are model types; without them, all. Checkpoints and references are kept between runs.
survey: install
	OMP_NUM_THREADS=1 PYTHONPATH=integration-tests/support \
		$(BIN)/python integration-tests/survey/survey.py --scratch .venv/survey $(NAMES)

# The harness gets an environment of its own: its dependencies hold back ours.
.venv-eval/installed:
	$(PYTHON) -m venv .venv-eval
	.venv-eval/bin/pip install torch==2.13.0 'lm-eval[api,hf]==0.4.13'
	touch $@

test-lm-eval: install .venv-eval/installed
	$(BIN)/pytest -s integration-tests/lm_eval/check_likelihoods.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: install
	$(BIN)/python -m grpc_tools.protoc --proto_path=outrider_proto=proto \
		--python_out=proto --pyi_out=proto --grpc_python_out=proto proto/generate.proto
