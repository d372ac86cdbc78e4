# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

# The GPU extra that suits the NVIDIA driver, if there is one. Override it with EXTRA=cuda12, or EXTRA= for none.
# CUDA 13 has dropped the cards below capability 7.5.
OLD_CARD = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^([1-6]\.|7\.[0-4])')
BY_DRIVER = $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\(1[23]\)\..*/cuda\1/p' | head -n 1)
EXTRA ?= $(if $(and $(BY_DRIVER),$(OLD_CARD)),cuda12,$(BY_DRIVER))
GPU := $(if $(EXTRA),.venv/has-$(EXTRA))

.PHONY: demo test lint proto docs
.NOTPARALLEL:

demo: $(or $(GPU),.venv/has-base)
	$(BIN)/caffelite demo

test: .venv/has-test $(GPU)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

proto: .venv/has-test
	$(BIN)/python -m grpc_tools.protoc -Iproto --descriptor_set_out=caffelite/proto/schema.binpb caffe.proto weights.proto

docs: .venv/has-test
	$(BIN)/python -m tests.layers.table

# The stem is an extra, or "base" for none.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable "$(subst [base],,.[$*])"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
