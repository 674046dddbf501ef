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

_SMALL = 2**14  # a weight with fewer entries is cut from a draw of this many numbers
# The factor on the initial weights for each activation. Any other activation has a gain of 1.
_GAINS = {activations.tanh: 5 / 3, activations.relu: 2**0.5, activations.leaky_relu: 2**0.5, activations.selu: 3 / 4}


def uniform(bound: float) -> Initializer:
    """Return an initializer that is uniform on (-bound, bound). A complex weight has the same variance."""

    def init(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        if jnp.issubdtype(dtype, jnp.complexfloating):
            real, imaginary = init(key, (2, *shape), jnp.finfo(dtype).dtype) / math.sqrt(2)
            return jax.lax.complex(real, imaginary)
        size = math.prod(shape)
        # Half precision has so few random bits that its draws would be biased.
        draw_dtype = jnp.promote_types(dtype, jnp.float32)
        # Each new shape would compile JAX's generator again, so all small weights are cut from draws of one size.
        flat: Any = jax.random.uniform(key, (max(size, _SMALL),), draw_dtype, -bound, bound)
        if size < _SMALL and is_concrete(flat):
            flat = np.asarray(flat)  # slicing in NumPy compiles nothing
        return to_jax(flat[:size].astype(dtype).reshape(shape))

    return init


def kaiming_uniform(activation: Any, fan_in: int) -> Initializer:
    """Return the uniform initializer that preserves the variance through this activation (He et al., 2015)."""
    function = getattr(activation, "func", activation)  # a partial of leaky_relu has the gain of leaky_relu
    gain = next((gain for known, gain in _GAINS.items() if known is function), 1.0)
    return uniform(gain * math.sqrt(3 / fan_in))


def check_initializer(name: str, value: Any) -> Any:
    """Require None or a function."""
    if value is not None and not callable(value):
        raise ArgumentError(
            f"expects a function of (key, shape, dtype) for `{name}`, but got {describe(value)}. "
            "Pass an initializer, such as `jax.nn.initializers.constant(value)`."
        )
    return value


def draw(
    key: jax.Array, dtype: DTypeLike, **entries: tuple[Initializer, tuple[int, ...]] | None
) -> dict[str, jax.Array]:
    """Draw an array for each `name=(initializer, shape)`.

    An entry `name=None` gives no array but still takes a key, so the other arrays do not depend on whether it is there.
    """
    arrays = {}
    for (name, entry), own_key in zip(entries.items(), keys.split(key, len(entries)), strict=True):
        if entry is None:
            continue
        init, shape = entry
        array = init(own_key, shape, dtype)
        if callable(array):
            raise ArgumentError(
                f"expects an array from the initializer of `{name}`, but got a function. "
                f"Call it to make the initializer: pass {getattr(init, '__name__', 'f')}()."
            )
        if jnp.shape(array) != shape:
            raise ShapeError(
                f"expects shape {shape} from the initializer of `{name}`, but got {jnp.shape(array)}. "
                "The initializer must return an array with the shape that it is given."
            )
        arrays[name] = jnp.asarray(array, dtype)
    return arrays
