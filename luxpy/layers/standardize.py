"""Standardisation by fixed statistics."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_flag, check_shape
from luxpy.core.checks.values import check_values
from luxpy.core.errors import ShapeError, naming, warn
from luxpy.core.inputs import as_host_array
from luxpy.core.layer import Layer
from luxpy.core.padded import stepwise
from luxpy.core.stored import Stored, as_stored, counted_from, pieces
from luxpy.core.trees import Tree
from luxpy.kernels.ranges import nan_if_infinite
from luxpy.layers.constant import Constant, real_array

_LEAST_STEPS = 30  # how many distinct numbers one deviation should span


class Standardize(Layer):
    """The layer `(x - mean) / std` for a model's input or, with `inverse`, `x * std + mean` for its output.

    `mean` and `std` are numbers, or arrays shaped as the trailing axes of `x`. `from_data` measures them. A `Padded`
    is mapped step by step.

    No params. State: `mean` and `std`, which no call changes.

    Examples:
        >>> x = np.array([[10.0, 7.0], [30.0, 7.0]])
        >>> model = lux.Standardize.from_data(x, 2)
        >>> model(x, *lux.setup(0, model))[0].tolist()
        [[-1.0, 0.0], [1.0, 0.0]]
    """

    mean: Constant
    std: Constant
    _: KW_ONLY
    inverse: bool = False

    def __init__(self, mean: ArrayLike, std: ArrayLike, *, inverse: bool = False) -> None:
        mean, std = real_array("mean", mean), real_array("std", std)
        if mean.ndim and std.ndim and mean.shape != std.shape:
            raise ShapeError(
                f"expects `mean` and `std` of one shape, but got {mean.shape} and {std.shape}. Match them."
            )
        check_values(std, lambda std: std > 0, "`std` above 0", "Use 1 for a constant feature.")
        self.mean, self.std = map(Constant, np.broadcast_arrays(mean, std))
        self.inverse = check_flag("inverse", inverse)

    @classmethod
    @naming("Standardize.from_data")
    def from_data(cls, data: Any, shape: int | Sequence[int], *, inverse: bool = False) -> Self:
        """Return the layer with the statistics of `data`. A feature that is constant gets a `std` of 1.

        Args:
            data: Training inputs or, with `inverse`, training targets. An array in a file is read in pieces.
            shape: The trailing axes whose entries each get their own statistics: the number of features, or `()` for
                one mean and one `std` in all, as the sensors of one field and a DeepONet's `(batch, points)` need.
            inverse: Give the layer that undoes the standardisation.
        """
        shape, data = check_shape("shape", shape), as_stored(data)
        data = data if isinstance(data, Stored) else as_host_array(data)
        if data.ndim <= len(shape) or data.shape[data.ndim - len(shape) :] != shape or 0 in data.shape:
            raise ShapeError(
                f"expects one or more samples whose last axes are {shape}, but got shape {data.shape}. "
                "Put the samples first, and give `shape=()` for one mean in all."
            )
        mean, std = _mean_and_std(data, shape)
        eps = float(jnp.finfo(data.dtype).eps) if jnp.issubdtype(data.dtype, jnp.floating) else 0
        varies = std > eps * np.abs(mean)
        # Nothing tells such a feature from one in very small units, so it is not made constant behind the user's back.
        if not inverse and (faint := np.argwhere(varies & (std + np.abs(mean) < 4 * eps * std.max()))).size:
            warn(
                f"Standardize.from_data finds the feature at {faint[0].tolist()} no larger than the rounding error of "
                "the others. If it is zero up to rounding, as at a boundary, its noise will be magnified: use "
                "`shape=()` for the sensors of one field. If its units are small, call Standardize(mean, std)."
            )
        return cls(mean, np.where(varies, std, 1), inverse=inverse)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        mean, std = self.mean.numbers(), self.std.numbers()
        blurred = (std != 1) & (std < _LEAST_STEPS * float(jnp.finfo(dtype).eps) * np.abs(mean))
        if is_concrete(key) and blurred.any():  # a traced call is only after the shapes, in float32
            warn(
                f"Standardize has a mean of {mean[blurred][0]:.4g} and a `std` of {std[blurred][0]:.4g}, so "
                f"{jnp.dtype(dtype)} can hardly tell its values apart. Subtract the offset in NumPy first, or set the "
                "model up in a wider dtype."
            )
        info = jnp.finfo(dtype)
        outside = (std < float(info.tiny)) | (np.maximum(std, np.abs(mean)) > float(info.max))
        if is_concrete(key) and outside.any():
            warn(
                f"Standardize has a mean of {mean[outside][0]:.4g} and a `std` of {std[outside][0]:.4g}, but "
                f"{jnp.dtype(dtype)} has its full precision only from {float(info.tiny):.2g} to {float(info.max):.2g}. "
                "Change the units in NumPy first, or set the model up in a wider dtype."
            )
        return {"mean": self.mean.array(dtype), "std": self.std.array(dtype)}

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x, shape = as_array(x), self.mean.shape
        if x.ndim < len(shape) or x.shape[x.ndim - len(shape) :] != shape:
            raise ShapeError(
                f"expects an input whose last axes are {shape}, but got shape {x.shape}. "
                "For statistics that fit any shape, use `from_data(data, shape=())`."
            )
        mean, std = (jax.lax.broadcast_to_rank(jnp.asarray(state[name]), x.ndim) for name in ("mean", "std"))
        dtype = jnp.result_type(x, mean, std, 0.0)
        x, mean, std = (part.astype(jnp.promote_types(dtype, jnp.float32)) for part in (x, mean, std))
        y = x * std + mean if self.inverse else (x - mean) / nan_if_infinite(std)
        return y.astype(dtype), state


def _mean_and_std(data: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Measure in float64, one piece at a time. The pieces' sums are joined by the pairwise update of the variance."""
    origin = mean = squares = np.zeros(shape)
    count = 0
    for start, piece in pieces(np.asarray(data) if isinstance(data, jax.Array) and is_concrete(data) else data):
        with counted_from(start):
            samples = real_array("data", piece).reshape(-1, *shape)
        origin = origin if count else samples[0].copy()
        deviations = samples - origin  # exactly zero for a constant feature
        own_mean, share = deviations.mean(axis=0), len(samples) / (count + len(samples))
        squares = squares + np.square(deviations - own_mean).sum(axis=0)
        if count:
            squares = squares + np.square(own_mean - mean) * count * share
        mean, count = mean + (own_mean - mean) * share, count + len(samples)
    return origin + mean, np.sqrt(squares / count)
