PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The exact versions to install. Users get the wide ranges of pyproject.toml.
PINS ?= --constraint constraints.txt

.PHONY: example test test-newest lock lint docs bench gpu-compile gpu

example: $(VENV)/.plot
	$(BIN)/python examples/simple_rnn.py

test: lint
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

# The newest release of every dependency, in a new environment. JAX goes past the [flax] extra's limit too.
test-newest:
	rm -rf .venv-newest
	$(MAKE) .venv-newest/.dev VENV=.venv-newest PINS=
	.venv-newest/bin/python -m pip install --quiet --upgrade jax
	$(MAKE) test VENV=.venv-newest PINS=

lock: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --upgrade --universal --python-version 3.11 --extra dev --extra docs \
		--no-annotate --custom-compile-command "make lock" --output-file constraints.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/zensical build --clean --strict

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/diffeq.py

gpu-compile:
	scripts/gpu-compile

# This installs nothing: it runs in your own Python, whose JAX sees the GPU. `make gpu ARGS=--help` lists the options.
gpu:
	PYTHONPATH="benchmarks$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m gpu_run $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "luxpy needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# One stamp file an extra, so that the example does not wait for the test tools.
$(VENV)/.plot $(VENV)/.dev $(VENV)/.docs $(VENV)/.diffeq: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[$*]"
	touch $@
