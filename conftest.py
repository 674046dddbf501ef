"""Set-up for the tests and for the examples in docstrings."""

import gc
import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share one GPU
# Nearly all of the tests' time goes to compiling code that runs once, so LLVM is told not to polish it. XLA's own
# rewrites still run. The reference cases and the examples are run as a user's would be, and `XLA_FLAGS= make test`
# runs everything so.
_FLAGS = ["--xla_backend_optimization_level=0"]
if jax.__version__.startswith("0.10."):
    # The older emitters are quicker, and so is compiling a program in one piece when every core has a test to run.
    _FLAGS += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(_FLAGS))
os.environ.setdefault("MPLBACKEND", "Agg")
gc.set_threshold(100_000)  # tracing makes many objects that live long, and each collection would walk them all

collect_ignore = ["luxpy/interop/from_nnx.py"]  # it has no examples, and NNX does not import on every JAX

hypothesis.settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, optax=optax, lux=lux)


@pytest.fixture
def x64():
    """Run a test with float64 available."""
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry each time XLA compiles something."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
