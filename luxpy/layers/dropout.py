"""Layers that drop entries at random in train mode, and change no value in test mode."""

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
    """Return a random key for one mask, and the state with its key advanced.

    In test mode, or with a rate of 0, return None and the unchanged state.
    """
    if not (rate and state["mode"].training):
        return None, state
    kept, used = jax.random.split(state["key"])
    return used, {**state, "key": kept}


class _Dropout(Layer):
    """The base of the dropout layers."""

    rate: float = checked(check_rate)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return random_state(key)


class Dropout(_Dropout):
    """Sets each entry to zero with probability `rate`, and divides the others by `1 - rate` (Srivastava et al., 2014).

    In test mode the layer changes no value.

    - Input: an array of any shape. A `Padded` is mapped at each time step.
    - Output: an array with the shape of the input.
    - Params: none.
    - State: `key` and `mode`. The same state gives the same mask, so pass the returned state to the next call.

    Args:
        rate: The probability of dropping an entry, in `[0, 1)`.
        shared_axes: The axes along which the mask is constant, where axis 0 is the batch. `(1, 2)` drops whole channels
            of images. `1` uses the same mask for all time steps of a sequence.

    Examples:
        >>> model = lux.Dropout(0.5)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.ones(100), params, state)
        >>> np.unique(y).tolist()
        [0.0, 2.0]
        >>> y, _ = model(jnp.ones(3), params, lux.testmode(state))
        >>> y.tolist()
        [1.0, 1.0, 1.0]
    """

    _: KW_ONLY
    shared_axes: int | tuple[int, ...] = checked(check_axes, default=())

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = as_inexact(x)
        shape = mask_shape(x.shape, check_axes(self.shared_axes))
        key, state = next_key(self.rate, state)
        if key is None:
            return x, state
        return drop(key, x, self.rate, shape), state


class AlphaDropout(_Dropout):
    """Dropout for selu networks, which preserves a mean of 0 and a variance of 1 (Klambauer et al., 2017).

    Each entry is set to the lower limit of selu with probability `rate`. The result is then scaled and shifted. In test
    mode the layer changes no value.

    - Input: an array of any shape. A `Padded` is mapped at each time step.
    - Output: an array with the shape of the input.
    - Params: none.
    - State: `key` and `mode`. The same state gives the same mask, so pass the returned state to the next call.

    Args:
        rate: The probability of dropping an entry, in `[0, 1)`.

    Examples:
        >>> model = lux.AlphaDropout(0.5)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.zeros(100), params, state)
        >>> [round(value, 2) for value in np.unique(y).tolist()]  # the dropped and the kept entries
        [-0.78, 0.78]
    """

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = as_inexact(x)
        key, state = next_key(self.rate, state)
        if key is None:
            return x, state
        return alpha_drop(key, x, self.rate), state


class VariationalHiddenDropout(_Dropout):
    """Dropout that keeps the same mask from call to call (Gal and Ghahramani, 2016).

    Inside a recurrent cell, a fixed-point iteration or the vector field of an ODE, every step then drops the same
    units. In test mode the layer changes no value.

    A `Recurrence` renews the masks in its cell after each batch of sequences. Anywhere else, call `renew` once per
    batch, in the objective or in the layer that contains your loop. Otherwise the same units stay dropped for the whole
    of training.

    - Input: an array whose trailing axes fit `shape`. A `Padded` is mapped at each time step.
    - Output: an array with the shape of the input.
    - Params: none.
    - State: `mask_key` and `mode`. A call does not change them.

    Args:
        rate: The probability of dropping an entry, in `[0, 1)`.
        shape: The shape of the mask, which broadcasts against the input's trailing axes. `None` stands for the input's
            length on that axis. So `(None, hidden)` draws a separate mask for each sample, whatever the batch size, and
            `hidden` draws one mask for all samples.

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
        trailing = tuple(size or 1 for size in self.shape)  # a 1 matches any length
        x = as_inexact(with_trailing(x, trailing, broadcast=True))
        if not (self.rate and state["mode"].training):
            return x, state
        shape = tuple(size or x.shape[axis] for axis, size in enumerate(self.shape, -len(self.shape)))
        return drop(state["mask_key"], x, self.rate, shape), state

    @staticmethod
    def renew(state: Tree) -> Tree:
        """Draw a new mask for every `VariationalHiddenDropout` that is in train mode.

        Args:
            state: The state of one such layer, or of a whole model.

        Returns:
            A state with the same structure, in which each `mask_key` in train mode is advanced.
        """
        if not isinstance(state, Mapping):
            raise StructureError(
                f"renew expects a state, but got {describe(state)}. The state determines the mask, so "
                "write `state = lux.VariationalHiddenDropout.renew(state)`."
            )

        def needs_new_mask(node: Any) -> bool:
            return isinstance(node, Mapping) and node.keys() == {"mask_key", "mode"} and node["mode"].training

        def renewed(node: Any) -> Any:
            if not needs_new_mask(node):
                return node
            return {**node, "mask_key": jax.random.split(node["mask_key"])[0]}

        return jax.tree.map(renewed, state, is_leaf=needs_new_mask)
