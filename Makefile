# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

# The GPU extra that suits the NVIDIA driver, if there is one. Override it with EXTRA=cuda12, or EXTRA= for none.
EXTRA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\(1[23]\)\..*/cuda\1/p' | head -n 1)
COMMA := ,
WITH_EXTRA := $(if $(EXTRA),$(COMMA)$(EXTRA))

.PHONY: demo test lint proto

demo: .venv/installed-base$(WITH_EXTRA)
	$(BIN)/caffelite demo

test: .venv/installed-test$(WITH_EXTRA)
	$(BIN)/python -m pytest

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

proto: .venv/installed-test
	$(BIN)/python -m grpc_tools.protoc -Iproto --descriptor_set_out=caffelite/proto/schema.binpb caffe.proto weights.proto

# The stem is a list of extras, in which "base" stands for none.
.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(patsubst base%,%,$(subst base$(COMMA),,$*))]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
