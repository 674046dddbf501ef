"""Arrays and random keys: their nodes in a checkpoint's tree, their tensors, and their way back to a device."""

import contextlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_key, numbers_of
from luxpy.checkpoint.container import Tensor, is_shape
from luxpy.core.dtypes import ENABLE_X64
from luxpy.core.errors import CheckpointError, DTypeError
from luxpy.core.trees import dotted

Node: TypeAlias = dict[str, Any]
Place: TypeAlias = tuple[str | int, ...]

ARRAYS = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct

# Each dtype's code in safetensors. Files hold these names, so an entry may be added but never changed.
_CODES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "complex128": "F64",  # with a last axis of 2
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"{kind}{bits}": "U8" for kind in ("int", "uint") for bits in (1, 2, 4)},
    **{f"float8_{name}": "U8" for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    **dict.fromkeys(["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"], "U8"),
}


class _WouldNarrow(CheckpointError, DTypeError):
    pass


def at(place: Place) -> str:
    """Name a place in a tree, for a message."""
    return f"`{dotted(place)}`" if place else "the root"


def array_node(leaf: Any, place: Place) -> Node:
    """Describe an array, or a `ShapeDtypeStruct`, without reading it."""
    if is_key(leaf):
        found: list[Any] = []

        def inspect(key: jax.Array) -> None:
            found.extend([jax.random.key_impl(key), jax.random.key_data(key).shape])

        jax.eval_shape(inspect, jax.ShapeDtypeStruct((), leaf.dtype))
        if not isinstance(found[0], str):
            raise CheckpointError(
                f"expects keys of one of JAX's own generators, but got {leaf.dtype} at {at(place)}. "
                "Save its jax.random.key_data."
            )
        return {"type": "key", "impl": found[0], "shape": list(leaf.shape), "key_shape": list(found[1])}
    if leaf.dtype.name not in _CODES or isinstance(leaf, np.ma.MaskedArray):
        got = "a masked array" if isinstance(leaf, np.ma.MaskedArray) else f"dtype {leaf.dtype}"
        raise CheckpointError(
            f"expects plain arrays of numbers, but got {got} at {at(place)}. Convert it, or make it a list."
        )
    if isinstance(leaf, np.ndarray | np.generic):
        kind = "numpy" if isinstance(leaf, np.ndarray) else "numpy scalar"
    else:
        kind = "jax weak" if leaf.weak_type else "jax"
    return {"type": "array", "dtype": leaf.dtype.name, "shape": list(leaf.shape), "kind": kind}


def tensor_of(node: Node) -> Tensor | None:
    """Return the tensor that holds an array or a key, or None if the node is no valid one."""
    match node:
        case {"type": "key", "impl": str(), "shape": [*shape], "key_shape": [*words]} if is_shape(shape + words):
            return Tensor("U32", (*shape, *words))
        case {"type": "array", "dtype": str(dtype), "shape": [*shape], "kind": kind} if dtype in _CODES:
            stored = shape + [2] * (dtype == "complex128")
            if is_shape(stored) and (kind in ("jax", "jax weak", "numpy") or (kind, shape) == ("numpy scalar", [])):
                return Tensor(_CODES[dtype], tuple(stored))
    return None


def check_readable(leaf: Any, place: Place) -> None:
    """Raise unless this process can read all of an array's numbers now."""
    if isinstance(leaf, jax.core.Tracer):
        got, fix = "a traced value", "Save outside jax.jit and other transforms."
    elif isinstance(leaf, jax.ShapeDtypeStruct):
        got, fix = "only a shape", "Save the arrays themselves."
    elif isinstance(leaf, jax.Array) and leaf.is_deleted():
        got, fix = "a deleted array", "It was donated to a call: save what that call returned."
    elif isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        got, fix = "one that is spread over several hosts", "Gather it first, or save with Orbax."
    else:
        return
    raise CheckpointError(f"expects arrays that it can read, but got {got} at {at(place)}. {fix}")


def to_host(leaf: Any) -> np.ndarray:
    """Return an array's numbers, or a key's, in this machine's byte order."""
    array = numbers_of(leaf)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def restore(node: Node, data: np.ndarray, like: Any, place: Place) -> Any:
    """Make an array or a key from its bytes. It goes where `like` is, or else it is of the kind that was saved."""
    if node["type"] == "key":
        words = data.view(np.uint32).reshape(node["shape"] + node["key_shape"])
        try:
            return _placed(jax.random.wrap_key_data(jnp.asarray(words), impl=node["impl"]), like)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"expects a key that this JAX can make at {at(place)}, but: {error}") from error
    if not hasattr(jnp, node["dtype"]):
        raise CheckpointError(f"expects dtypes that this JAX has, but got {node['dtype']} at {at(place)}. Upgrade it.")
    array = data.view(getattr(jnp, node["dtype"]).dtype).reshape(node["shape"])
    if isinstance(like, np.ndarray | np.generic):
        return array[()] if isinstance(like, np.generic) else array
    if node["kind"].startswith("numpy") and getattr(like, "sharding", None) is None:
        return array[()] if node["kind"] == "numpy scalar" else array
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise _WouldNarrow(
            f"expects dtypes that JAX can hold, but {at(place)} is {array.dtype} and x64 is off. To keep it, "
            f"{ENABLE_X64}. To narrow it, load inside `with jax.enable_x64():` and cast, as with lux.f32."
        )
    return _placed(_weakly_typed(array) if node["kind"] == "jax weak" else array, like)


def _weakly_typed(array: np.ndarray) -> Any:
    """JAX has no public cast to a weak type, but an array made from a Python number keeps its own when written to."""
    for number in (0, 0.0, 0j):
        for x64 in (False, True):
            with jax.enable_x64(x64):
                if jnp.result_type(number) == array.dtype:
                    return jnp.full(array.shape, number).at[...].set(array)
    return array


def _placed(array: Any, like: Any) -> jax.Array:
    sharding, where = getattr(like, "sharding", None), contextlib.nullcontext()
    if isinstance(like, jax.Array) and not like.committed and like.sharding.num_devices == 1:
        # An array that is free to move must stay so, or jit would compile again and refuse to mix it with others.
        sharding, where = None, jax.default_device(*like.sharding.device_set)
    elif isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):  # from jax.eval_shape
        sharding = None if jax.sharding.get_abstract_mesh().empty else like.sharding.spec
    with where:
        return jax.device_put(array, sharding).block_until_ready()
