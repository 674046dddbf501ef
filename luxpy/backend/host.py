"""Creating small arrays without compiling anything.

Outside `jax.jit`, JAX compiles a program for each operation and shape, even for `jnp.zeros`. Each compilation takes
from ten to some hundreds of milliseconds, and a script starts with dozens of them. The functions here use NumPy for
operations whose result is exact. Arithmetic that rounds is left to JAX, so the results are the same bit for bit.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, find_top_trace
from jax.extend.core.primitives import broadcast_in_dim_p
from jax.typing import DTypeLike

from luxpy.backend.jaxprs import body_of
from luxpy.backend.leaves import Tree

_ALIGNMENT = 64  # bytes
_SMALL = 2**18  # entries; a larger array is made on the device, to avoid a large copy


def is_eager() -> bool:
    """Return whether operations run immediately on one device: no JAX transform is active, and no mesh is set."""
    current = find_top_trace(())
    with jax.core.eval_context():
        is_transformed = current is not find_top_trace(())
    return not is_transformed and jax.sharding.get_abstract_mesh().empty


def is_unplaced(value: Any) -> bool:
    """Return whether a value is a concrete JAX array that is not committed to a device."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.committed


def to_jax(value: Any) -> jax.Array:
    """Return `jnp.asarray(value)`, without the compilation that JAX 0.12 needs for each shape of NumPy array."""
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    if is_numpy and value.size <= _SMALL and jnp.issubdtype(value.dtype, jnp.number) and is_eager():
        return jax.device_put(np.array(value))  # a copy, since a CPU device may share the memory that it is given
    return jnp.asarray(value)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return NumPy zeros in aligned memory, which JAX's CPU device can use without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def converted(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Return `array.astype(dtype)` for a floating dtype. Exact casts of small integer arrays on a CPU use NumPy."""
    if array.dtype.kind in "biu" and array.size <= _SMALL and is_eager() and _is_on_one_cpu(array):
        labels = np.asarray(array)
        numbers = labels.astype(dtype)
        if np.array_equal(numbers, labels):
            return jax.device_put(numbers, array.sharding if array.committed else None)
    return array.astype(dtype)


def _is_on_one_cpu(array: jax.Array) -> bool:
    return not isinstance(array, jax.core.Tracer) and [device.platform for device in array.devices()] == ["cpu"]


def with_fills_from_host(f: Callable[[Tree], Tree], arrays: Tree) -> Tree:
    """Return `f(arrays)`, for a function such as an optimizer's `init` that mostly calls `jnp.zeros_like`.

    A "fill" is an equation that broadcasts one constant to an array. `f` is traced, NumPy computes the fills, and JAX
    evaluates the other equations eagerly. If tracing fails, `f` is called a second time, without tracing.
    """
    if not (is_eager() and all(map(is_unplaced, jax.tree.leaves(arrays)))):
        return f(arrays)  # `zeros_like` follows the devices of its argument, which a trace does not show
    try:
        with jax.checking_leaks():
            traced, shapes = jax.make_jaxpr(lambda: f(arrays), return_shape=True)()
    except Exception:  # `f` needs concrete values, leaks a tracer, or has an error that the plain call will raise
        traced = None
    if traced is None:
        return f(arrays)

    body = body_of(traced)
    fills = {eqn.outvars[0]: _filled(eqn.outvars[0], eqn.invars[0]) for eqn in body.eqns if _is_small_fill(eqn)}
    other_equations = [eqn for eqn in body.eqns if not _is_small_fill(eqn)]
    # The results of the fills become extra inputs of the remaining jaxpr.
    inputs = [*body.constvars, *body.invars, *fills]
    debug_info = body.debug_info.with_unknown_names()
    rest = Jaxpr([], inputs, body.outvars, other_equations, body.effects, debug_info)
    results = jax.core.eval_jaxpr(rest, [], *traced.consts, *fills.values())
    for index, atom in enumerate(body.outvars):
        if isinstance(atom, Literal) and not _is_weak(atom):
            results[index] = _filled(atom, atom)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_small_fill(eqn: JaxprEqn) -> bool:
    """Return whether an equation broadcasts a scalar literal to a small array, neither weakly typed nor sharded."""
    if eqn.primitive is not broadcast_in_dim_p or not isinstance(eqn.invars[0], Literal):
        return False
    is_plain = not _is_weak(eqn.outvars[0]) and eqn.params["sharding"] is None
    return is_plain and np.ndim(eqn.invars[0].val) == 0 and math.prod(eqn.params["shape"]) <= _SMALL


def _is_weak(atom: Any) -> bool:
    return atom.aval.weak_type


def _filled(like: Any, number: Any) -> jax.Array:
    """Return an array with the shape and dtype of the variable `like`, filled with the literal `number`."""
    return jax.device_put(np.full(like.aval.shape, number.val, like.aval.dtype))
