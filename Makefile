PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The exact versions to install. Users get the wide ranges of pyproject.toml.
PINS ?= --constraint constraints.txt

# Every core runs a test of its own, and BLAS's threads are very slow when they have to wait for a core.
quick test test-examples: export OPENBLAS_NUM_THREADS = 1

NATIVE := luxpy/kernels/native
NATIVE_SOURCES := $(wildcard $(NATIVE)/*.cc $(NATIVE)/*.h)

.PHONY: example quick test test-examples kernels test-plain sanitize test-newest lock lint docs figures bench gpu-compile gpu

example: $(VENV)/.plot
	$(BIN)/python examples/simple_rnn.py

# The examples and the tutorials train real models, which takes minutes in all. `test` runs only the spiral example.
EXAMPLES := tests/test_examples.py::test_the_quick_form tests/test_docs.py::test_tutorial

# The contract, the main layers and losses, and training from the data to the checkpoint.
QUICK := tests/core tests/layers/test_dense_and_chain.py tests/losses/test_losses.py tests/data/test_loader.py \
	tests/data/test_intake.py tests/training/test_step.py tests/training/fit/test_fit.py \
	tests/training/fit/test_validation.py tests/training/fit/test_identity.py tests/operators/test_deeponet.py \
	tests/releases tests/test_docstrings.py

quick: lint kernels
	JAX_COMPILATION_CACHE_DIR=.cache/jax JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
		$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(QUICK)

test: lint kernels
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(addprefix --deselect ,$(EXAMPLES))

test-examples: kernels
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(EXAMPLES)

# An install goes on quietly if the kernels do not compile. With a compiler at hand, that is an error here.
kernels: $(VENV)/.dev
	@if [ "$$LUXPY_NATIVE" = 0 ] || ! $${CXX:-c++} --version > /dev/null 2>&1; then \
		echo "The native kernels are NOT CHECKED: they are turned off, or there is no C++ compiler."; \
	else \
		set -e; \
		[ -e $(NATIVE)/_compiled.abi3.so ] || LUXPY_REQUIRE_NATIVE=1 $(BIN)/python -m pip install --quiet --no-deps --editable .; \
		$(BIN)/python -c 'import sys, luxpy; status = luxpy.kernels.native_status(); print(status); sys.exit(not status.kernels)'; \
	fi

# The layers that have a native kernel, without it.
test-plain: $(VENV)/.dev
	LUXPY_NATIVE=0 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 \
		tests/layers/test_recurrent.py tests/layers/test_conv.py tests/kernels/test_conv.py
	LUXPY_NATIVE=0 $(BIN)/python tests/reference/check.py recurrent conv

sanitize: $(VENV)/.dev
	scripts/sanitize $(BIN)/python

# The newest release of every dependency, in a new environment. JAX goes past the [flax] extra's limit too.
test-newest:
	rm -rf .venv-newest
	$(MAKE) .venv-newest/.dev VENV=.venv-newest PINS=
	.venv-newest/bin/python -m pip install --quiet --upgrade jax
	$(MAKE) test test-examples VENV=.venv-newest PINS=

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

# The figures of the tutorials and the gallery. One example reads its data from the aeon package.
figures: kernels
	$(BIN)/python scripts/figures.py

bench: kernels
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

# One stamp file an extra, so that the example does not wait for the test tools. An install compiles the kernels in place.
$(VENV)/.plot $(VENV)/.dev $(VENV)/.docs $(VENV)/.diffeq: $(VENV)/.%: pyproject.toml setup.py constraints.txt $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[$*]"
	touch $@
