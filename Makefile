PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# JAX needs a plugin for NVIDIA GPUs. torch's ordinary Linux wheel brings its own support.
EXTRAS ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo cuda)
COMMA := ,

.PHONY: run setup lint docs test test-system learn bench

run: $(READY)
	$(BIN)/python -m platform +experiment=mae_resnet $(ARGS)

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev$(addprefix $(COMMA),$(EXTRAS))]"
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/make_reference.py

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-system: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m system $(ARGS)

learn: $(READY)
	XLA_FLAGS= $(BIN)/pytest -m learn -s $(ARGS)

bench: $(READY)
	$(BIN)/python tests/benchmarks/run.py $(ARGS)
