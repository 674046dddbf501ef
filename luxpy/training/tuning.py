"""Choices that follow from the size of a step: the options for XLA's CPU compiler, and blocks of steps on a GPU.

The options choose threads and libraries, never fast-math. They follow from the program's shapes, not from timings, so a
resumed run gets the same ones. docs/performance.md has the measurements.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from luxpy.backend.jaxprs import body_of, has_loop

Option: TypeAlias = tuple[str, Any]

_IN_PROGRAM_ORDER = "xla_cpu_enable_concurrency_optimized_scheduler", False  # keeps less in the cache at once
_ONE_THREAD = "xla_cpu_multi_thread_eigen", False
_PRODUCTS_BY_EIGEN = "xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_REDUCE"
_EIGEN_WINS_WHEN_SMALL = jax.__version_info__ < (0, 11)
_WORK_FOR_TWO_THREADS = 2**18  # in multiply-adds; below it, waking a thread takes longer than the operation
_WORK_AN_ENTRY = 8
_WORK_OF_A_LIGHT_STEP = 2**32  # in multiply-adds; an H100 needs at least 0.13 ms for it in float32


def compile_tuned(traced: Any) -> Callable[..., Any]:
    """Compile a traced function for the CPU, with those of the options that this version of XLA knows."""
    lowered, options = traced.lower(), cpu_options(traced.jaxpr)
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:  # asking about each option compiles a program, so that waits for a refusal
        known = dict(filter(_is_known, options.items()))
        if known == options:
            raise
    return lowered.compile(known)


def cpu_options(program: Any) -> dict[str, Any]:
    """Return the compiler options that suit a traced program."""
    operations = list(_operations(body_of(program), in_scan=False))
    is_small = max(_work(eqn) for eqn, _ in operations) < _WORK_FOR_TWO_THREADS
    is_recurrent = any(in_scan and eqn.primitive.name == "dot_general" for eqn, in_scan in operations)
    options: list[Option] = [_IN_PROGRAM_ORDER]
    if is_small:
        options.append(_ONE_THREAD)
    if is_small and _EIGEN_WINS_WHEN_SMALL and not is_recurrent:
        options.append(_PRODUCTS_BY_EIGEN)
    return dict(options)


def is_light(program: Any) -> bool:
    """Tell whether a GPU might finish a traced step in about the time that a call from Python takes."""
    if has_loop(program):
        return False
    return sum(_work(eqn) for eqn, _ in _operations(body_of(program), in_scan=False)) < _WORK_OF_A_LIGHT_STEP


@functools.cache
def _is_known(option: Option) -> bool:
    """Options come and go between versions of JAX."""
    try:
        jax.jit(lambda: None, compiler_options=dict([option])).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _operations(jaxpr: Any, *, in_scan: bool) -> Iterator[tuple[JaxprEqn, bool]]:
    for eqn in jaxpr.eqns:
        bodies = list(jaxprs_in_params(eqn.params))
        for body in bodies:
            yield from _operations(body, in_scan=in_scan or eqn.primitive.name == "scan")
        if not bodies:
            yield eqn, in_scan


def _work(eqn: JaxprEqn) -> int:
    def shape(atom: Any) -> tuple[int, ...]:
        return getattr(atom.aval, "shape", ())

    written = sum(math.prod(shape(var)) for var in eqn.outvars)
    match eqn.primitive.name:
        case "dot_general":
            return written * math.prod(shape(eqn.invars[0])[axis] for axis in eqn.params["dimension_numbers"][0][0])
        case "conv_general_dilated":
            return written * math.prod(shape(eqn.invars[1]))
        case "dynamic_update_slice" | "broadcast_in_dim":  # the first is done in place, and the second is fused away
            return 0
    return _WORK_AN_ENTRY * written
