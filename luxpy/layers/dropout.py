"""Layers that drop entries at random in train mode, and pass their input on in test mode."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax
from jax.typing import DTypeLike

from luxpy.core.checks.dropout import check_axes, check_rate, mask_shape
from luxpy.core.checks.inputs import as_inexact, with_trailing
from luxpy.core.checks.settings import check_shape, check_size
from luxpy.core.errors import StructureError
from luxpy.core.layer import Layer
from luxpy.core.modes import Mode
from luxpy.core.padded import stepwise
from luxpy.core.trees import Tree, describe
from luxpy.core.value import checked
from luxpy.kernels.masks import alpha_drop, drop


def random_state(key: jax.Array) -> Tree:
    """Return the state of a layer that draws masks."""
    return {"key": key, "mode": Mode()}


def next_key(rate: float, state: Tree) -> tuple[jax.Array | None, Tree]:
    """Return a key to draw with and the advanced state, or None and the same state if nothing is to be dropped."""
    if not (rate and state["mode"].training):
        return None, state
    kept, used = jax.random.split(state["key"])
    return used, {**state, "key": kept}


class _Dropout(Layer):
    rate: float = checked(check_rate)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return random_state(key)


class Dropout(_Dropout):
    """Zeroes each entry with probability `rate`, and divides the rest by `1 - rate` (Srivastava et al., 2014).

    It maps an array to one of its shape, and a `Padded` step by step. In test mode it changes nothing.

    Args:
        rate: The probability of dropping, from 0 to below 1.
        shared_axes: The axes, counting the batch, along which the mask is the same. `(1, 2)` drops whole channels of
            images, and `1` gives a sequence one mask for all its steps.

    No params. State: `key` and `mode`. The same state gives the same mask, so pass the returned one to the next call.

    Examples:
        >>> model = lux.Dropout(0.5)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.ones(100), params, state)
        >>> np.unique(y).tolist()
        [0.0, 2.0]
        >>> model(jnp.ones(3), params, lux.testmode(state))[0].tolist()
        [1.0, 1.0, 1.0]
    """

    _: KW_ONLY
    shared_axes: int | tuple[int, ...] = checked(check_axes, default=())

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = as_inexact(x)
        shape = mask_shape(x.shape, check_axes(self.shared_axes))
        key, state = next_key(self.rate, state)
        return x if key is None else drop(key, x, self.rate, shape), state


class AlphaDropout(_Dropout):
    """Dropout for selu networks, which keeps a mean of 0 and a variance of 1 (Klambauer et al., 2017).

    Each entry is set to selu's lower limit with probability `rate`, and the result is scaled and shifted. It maps an
    array to one of its shape. In test mode it changes nothing.

    No params. State: `key` and `mode`, as Dropout's.
    """

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = as_inexact(x)
        key, state = next_key(self.rate, state)
        return x if key is None else alpha_drop(key, x, self.rate), state


class VariationalHiddenDropout(_Dropout):
    """Dropout that keeps one mask from call to call (Gal and Ghahramani, 2016).

    So inside a recurrent cell, a fixed-point iteration or an ODE's field, every step drops the same units. It maps an
    array to one of its shape. In test mode it changes nothing.

    A `Recurrence` renews the masks in its cell after each batch of sequences. Anywhere else, call `renew` once a
    batch, in the objective or in the layer around your loop, or the same units stay dropped for the whole of training.

    Args:
        rate: The probability of dropping, from 0 to below 1.
        shape: The mask's shape, which broadcasts against the input's trailing axes. None stands for the input's own
            length: `(None, hidden)` gives each sample of any batch its own mask, and `hidden` gives one to all.

    No params. State: `mask_key` and `mode`. A call returns them as they came.

    Examples:
        >>> model = lux.VariationalHiddenDropout(0.5, (None, 16))
        >>> params, state = lux.setup(0, model)
        >>> x = jnp.ones((4, 16))
        >>> first, state = model(x, params, state)
        >>> second, state = model(x, params, state)
        >>> third, state = model(x, params, lux.VariationalHiddenDropout.renew(state))
        >>> np.array_equal(first, second), np.array_equal(first, third)
        (True, False)
    """

    shape: int | tuple[int | None, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.shape if isinstance(self.shape, tuple | list) else check_shape("shape", self.shape)
        self.shape = tuple(None if size is None else check_size("shape", size) for size in sizes)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return {"mask_key": key, "mode": Mode()}

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        assert isinstance(self.shape, tuple)
        x = as_inexact(with_trailing(x, tuple(size or 1 for size in self.shape), broadcast=True))
        shape = tuple(size or x.shape[axis] for axis, size in enumerate(self.shape, -len(self.shape)))
        return drop(state["mask_key"], x, self.rate, shape) if self.rate and state["mode"].training else x, state

    @staticmethod
    def renew(state: Tree) -> Tree:
        """Return a state, one layer's or a whole model's, with a new mask for each such layer in train mode."""
        if not isinstance(state, Mapping):
            raise StructureError(
                f"renew expects a state, but got {describe(state)}. The mask is not in the model: "
                "write `state = lux.VariationalHiddenDropout.renew(state)`."
            )

        def is_ours(node: Any) -> bool:
            return isinstance(node, Mapping) and node.keys() == {"mask_key", "mode"} and node["mode"].training

        def renewed(node: Any) -> Any:
            return {**node, "mask_key": jax.random.split(node["mask_key"])[0]} if is_ours(node) else node

        return jax.tree.map(renewed, state, is_leaf=is_ours)
