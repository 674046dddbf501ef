"""How the built-in layers draw their initial weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from luxpy import activations
from luxpy.backend import keys
from luxpy.backend.host import to_jax
from luxpy.backend.leaves import is_concrete
from luxpy.core.errors import ArgumentError, ShapeError
from luxpy.core.layer import Initializer
from luxpy.core.trees import describe

_SMALL = 2**14
_GAINS = {activations.tanh: 5 / 3, activations.relu: 2**0.5, activations.leaky_relu: 2**0.5, activations.selu: 3 / 4}


def uniform(bound: float) -> Initializer:
    """Return an initializer that is uniform on (-bound, bound). A complex weight has the same variance."""

    def init(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        if jnp.issubdtype(dtype, jnp.complexfloating):
            return jax.lax.complex(*init(key, (2, *shape), jnp.finfo(dtype).dtype) / math.sqrt(2))
        size = math.prod(shape)
        # Each new shape would compile JAX's generator again, so all small weights are cut from draws of one size.
        # Half precision has so few random bits that its draws would lean to one side.
        flat: Any = jax.random.uniform(key, (max(size, _SMALL),), jnp.promote_types(dtype, jnp.float32), -bound, bound)
        if size < _SMALL and is_concrete(flat):
            flat = np.asarray(flat)
        return to_jax(flat[:size].astype(dtype).reshape(shape))

    return init


def kaiming_uniform(activation: Any, fan_in: int) -> Initializer:
    """Return the initializer that keeps the variance through this activation (He et al., 2015)."""
    function = getattr(activation, "func", activation)  # a partial of leaky_relu is still one
    gain = next((gain for known, gain in _GAINS.items() if known is function), 1.0)
    return uniform(gain * math.sqrt(3 / fan_in))


def check_initializer(name: str, value: Any) -> Any:
    """Require None or a function."""
    if value is not None and not callable(value):
        raise ArgumentError(
            f"expects a function of (key, shape, dtype) for `{name}`, but got {describe(value)}. "
            "Use one of jax.nn.initializers, such as `constant(value)`."
        )
    return value


def draw(
    key: jax.Array, dtype: DTypeLike, **entries: tuple[Initializer, tuple[int, ...]] | None
) -> dict[str, jax.Array]:
    """Draw an array for each `name=(initializer, shape)`, and skip each `name=None`."""
    arrays = {}
    for (name, entry), own_key in zip(entries.items(), keys.split(key, len(entries)), strict=True):
        if entry is None:
            continue
        init, shape = entry
        array = init(own_key, shape, dtype)
        if callable(array):
            raise ArgumentError(
                f"expects an array from the initializer of `{name}`, but got a function. "
                f"Call it to make the initializer: {getattr(init, '__name__', 'f')}()."
            )
        if jnp.shape(array) != shape:
            raise ShapeError(
                f"expects shape {shape} from the initializer of `{name}`, but got {jnp.shape(array)}. "
                "Have it use its `shape` argument."
            )
        arrays[name] = jnp.asarray(array, dtype)
    return arrays
