"""The Fourier neural operator of Li et al. (2021)."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from luxpy.activations import ActivationLike, gelu, identity, resolve
from luxpy.core.checks.inputs import as_array, with_features
from luxpy.core.checks.settings import check_flag, check_number, check_shape, check_size
from luxpy.core.errors import ArgumentError, ShapeError
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.core.wrapper import Wrapper
from luxpy.kernels.fused import fuse
from luxpy.kernels.spectral import spectral_conv
from luxpy.layers.containers import MLP, Chain
from luxpy.layers.linear import Dense
from luxpy.layers.weights import draw, uniform


def _check_padding(name: str, value: Any) -> float:
    """Check that a padding is a fraction from 0 to 1, and return it as a float."""
    padding = check_number(name, value, "[0, inf)")
    if padding > 1:
        raise ArgumentError(
            f"expects `{name}` to be a fraction of each axis, from 0 to 1, but got {value}. "
            "The padding is not a number of points. For example, pass 0.25 to add 4 points to a grid of 16."
        )
    return padding


def _on_grid(x: Any, rank: int, features: int) -> jax.Array:
    """Check that `x` is an array `(batch, *space, features)` with `rank` spatial axes, and return it."""
    x = as_array(x)
    if x.ndim != rank + 2:
        axis_names = ", ".join("xyz"[:rank])
        raise ShapeError(
            f"expects shape (batch, {axis_names}, features), but got {x.shape}. "
            "Pass an input with a batch axis and a feature axis, and `modes` with one entry per spatial axis."
        )
    return with_features(x, features)


class SpectralConv(Layer):
    """The spectral convolution `inverse_fft(fft(x) @ weight)` of Li et al. (2021), on the lowest Fourier modes.

    Each kept mode is multiplied by its own complex matrix, and all higher modes are dropped. The grid must be uniform,
    and must leave out the end of the period. The same params work at every resolution.

    - Input: an array `(batch, *space, in_features)`, with 1 to 3 spatial axes.
    - Output: an array `(batch, *space, out_features)`.
    - Params: `weight (2, *frequencies, in_features, out_features)`, whose first axis holds the real and the imaginary
      part. For `m` modes, the frequencies run from 0 to `m - 1` on the last spatial axis, and from `1 - m` to `m - 1`
      on the other axes. The initial weight is uniform within `±1 / sqrt(in_features)`.
    - State: none.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        modes: The number of modes to keep, with one entry per spatial axis. An integer means one spatial axis. An entry
            `m` keeps the frequencies from `1 - m` to `m - 1`, and needs a period of at least `2 * m - 1` grid points,
            including the padding.
        padding: The fraction, from 0 to 1, by which the period of each axis is longer than the grid. The input is zero
            in the added part, so the two ends of an axis are not neighbours. The fraction is not rounded to a whole
            number of points. With 0, the convolution is periodic on the grid.

    Examples:
        >>> model = lux.SpectralConv(3, 5, modes=(2, 2))
        >>> params, state = lux.setup(0, model)
        >>> params["weight"].shape
        (2, 3, 2, 3, 5)
        >>> lux.predict(model, np.ones((1, 8, 6, 3)), params, state).shape
        (1, 8, 6, 5)
    """

    in_features: int = checked(check_size)
    out_features: int = checked(check_size)
    modes: int | Sequence[int] = checked(check_shape)
    _: KW_ONLY
    padding: float = checked(_check_padding, default=0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(check_shape("modes", self.modes)) <= 3:
            raise ArgumentError(
                f"expects `modes` for 1 to 3 axes, but got {self.modes}. Pass one number of modes per spatial axis."
            )

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        *other_modes, last_modes = check_shape("modes", self.modes)
        # The spectrum of a real signal is Hermitian, so the last axis needs no negative frequencies.
        frequencies = [2 * count - 1 for count in other_modes] + [last_modes]
        shape = (2, *frequencies, self.in_features, self.out_features)
        return draw(key, dtype, weight=(uniform(1 / math.sqrt(self.in_features)), shape))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        modes = check_shape("modes", self.modes)
        x = _on_grid(x, len(modes), self.in_features)
        grid = x.shape[1:-1]
        # A period of fewer than 2 m - 1 points would make two of the kept frequencies equal on the grid (aliasing).
        period_factor = 1 + self.padding
        smallest_grid = tuple(math.ceil((2 * count - 1) / period_factor) for count in modes)
        if any(size < needed for size, needed in zip(grid, smallest_grid, strict=True)):
            most_modes = tuple(int(size * period_factor + 1) // 2 for size in grid)
            raise ShapeError(
                f"expects a grid of at least {smallest_grid} points, but got {grid}, which is too coarse to resolve "
                f"its Fourier modes. Use a finer grid, or at most {most_modes} modes."
            )
        return fuse(None, spectral_conv, (x, params["weight"]), None, padding=self.padding), state


class WithGrid(Wrapper):
    """A wrapper that appends the grid's coordinates to the features: `layer(concatenate(x, coordinates))`.

    The input is `x (batch, *space, in_features)`, with `rank` spatial axes. On an axis with n points, point i has the
    coordinate i / n.
    """

    layer: Layer
    in_features: int = checked(check_size)
    rank: int = checked(check_size)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = _on_grid(x, self.rank, self.in_features)
        # Make the coordinates in the dtype that the layer computes in. A wider dtype would promote the whole layer, and
        # a narrower one would round the coordinates.
        dtype = jnp.result_type(x, *jax.tree.leaves(params), 0.0)
        axes = [jnp.asarray(np.arange(size) / size, dtype) for size in x.shape[1:-1]]
        coordinates = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1)
        coordinates = jnp.broadcast_to(coordinates, (*x.shape[:-1], self.rank))
        features = jnp.concatenate([x.astype(dtype), coordinates], axis=-1)
        return self.layer(features, params, state)


class FourierBlock(Layer):
    """One block of a Fourier neural operator: `activation(spectral(x) + pointwise(x))`."""

    spectral: Layer
    pointwise: Layer
    activation: ActivationLike = None

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        global_part, spectral_state = self.spectral(x, params["spectral"], state["spectral"])
        local_part, pointwise_state = self.pointwise(x, params["pointwise"], state["pointwise"])
        y = fuse(self.activation, identity, (global_part + local_part,), None)
        return y, {"spectral": spectral_state, "pointwise": pointwise_state}


class FourierNeuralOperator(Chain):
    """The Fourier neural operator (FNO) of Li et al. (2021), which maps between fields on a uniform grid.

    It is a `Chain` of three stages, and the same params work at every resolution.

    1. A `Dense` layer lifts the input to `width` features.
    2. Each block computes `activation(SpectralConv(x) + Dense(x))`. The last block has no activation.
    3. An `MLP` with `2 * width` hidden features projects the result to `out_features`.

    By default, a cyclic shift of the input shifts the output in the same way, which suits only a periodic problem. For
    a problem with boundaries, pass `grid=True` and a `padding` such as 0.25.

    - Input: an array `(batch, *space, in_features)`, with 1 to 3 spatial axes.
    - Output: an array `(batch, *space, out_features)`.
    - Params: `lift`, then `block_1`, `block_2`, ..., each with `spectral` and `pointwise`, and then `project`.
    - State: no arrays.

    Args:
        in_features: The number of input fields. Do not count the coordinates that `grid` adds.
        out_features: The number of output fields.
        width: The number of features in each block.
        modes: The number of Fourier modes to keep, with one entry per spatial axis, as in `SpectralConv`. An integer
            means one spatial axis.
        layers: The number of blocks.
        activation: The activation of the blocks and of the projection's hidden layer, as a function or its name.
        grid: Whether to append the coordinates to the input's features. On an axis with n points, point i has the
            coordinate i / n.
        padding: The fraction of each axis, from 0 to 1, over which each `SpectralConv` sees zeros beyond the grid. This
            keeps the two ends of an axis from being neighbours. The fraction is the same at every resolution.

    Examples:
        One model runs on two resolutions:

        >>> model = lux.FourierNeuralOperator(1, 1, width=4, modes=3, layers=1, grid=True, padding=0.25)
        >>> params, state = lux.setup(0, model)
        >>> [lux.predict(model, np.ones((2, size, 1)), params, state).shape for size in (8, 32)]
        [(2, 8, 1), (2, 32, 1)]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int,
        modes: int | Sequence[int],
        *,
        layers: int = 4,
        activation: ActivationLike = gelu,
        grid: bool = False,
        padding: float = 0.0,
    ) -> None:
        in_features = check_size("in_features", in_features)
        out_features = check_size("out_features", out_features)
        width = check_size("width", width)
        activation = resolve(activation)
        layers = check_size("layers", layers)
        padding = _check_padding("padding", padding)
        rank = len(check_shape("modes", modes))

        blocks = {}
        for number in range(1, layers + 1):
            spectral = SpectralConv(width, width, modes, padding=padding)
            block_activation = activation if number < layers else None
            blocks[f"block_{number}"] = FourierBlock(spectral, Dense(width, width), block_activation)
        project = MLP((width, 2 * width, out_features), activation)
        lift: Layer = Dense(in_features, width)
        if check_flag("grid", grid):
            lift = WithGrid(Dense(in_features + rank, width), in_features, rank)
        super().__init__(lift=lift, **blocks, project=project)
