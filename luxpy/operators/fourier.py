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
    padding = check_number(name, value, "[0, inf)")
    if padding > 1:
        raise ArgumentError(
            f"expects `{name}` to be a fraction of each axis, from 0 to 1, but got {value}. "
            "It is not a number of points: pass 0.25 for 4 points on a grid of 16."
        )
    return padding


def _on_grid(x: Any, rank: int, features: int) -> jax.Array:
    """Require an array `(batch, *space, features)` with `rank` spatial axes."""
    x = as_array(x)
    if x.ndim != rank + 2:
        raise ShapeError(
            f"expects shape (batch, {', '.join('xyz'[:rank])}, features), but got {x.shape}. "
            "Give `modes` one entry a spatial axis, and the input a batch axis and a feature axis."
        )
    return with_features(x, features)


class SpectralConv(Layer):
    """A periodic convolution that multiplies each low Fourier mode by its own matrix, and drops the other modes.

    It maps `(batch, *space, in_features)` to `(batch, *space, out_features)`, in 1 to 3 dimensions. The grid is even
    and leaves out the end of the period. The same params serve every resolution (Li et al., 2021).

    Args:
        modes: One entry a spatial axis; an int means one axis. An entry m keeps the frequencies from 1 - m to m - 1,
            and needs 2 m - 1 or more grid points in the period, which includes the padding.
        padding: Lengthens the period of each axis by this fraction, from 0 to 1. The input is zero in the added part,
            which keeps the two ends of the axis apart. The fraction is not rounded to a whole number of points.

    Params: `weight (2, *frequencies, in_features, out_features)`, the real and the imaginary part, uniform within
    `1 / sqrt(in_features)`. The frequencies run from 0 to m - 1 on the last spatial axis, and from 1 - m to m - 1 on
    the others. No state.

    Examples:
        >>> model = lux.SpectralConv(3, 5, (4, 4))
        >>> y, state = model(jnp.ones((2, 16, 12, 3)), *lux.setup(0, model))
        >>> y.shape
        (2, 16, 12, 5)
    """

    in_features: int = checked(check_size)
    out_features: int = checked(check_size)
    modes: int | Sequence[int] = checked(check_shape)
    _: KW_ONLY
    padding: float = checked(_check_padding, default=0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(check_shape("modes", self.modes)) <= 3:
            raise ArgumentError(f"expects `modes` for 1 to 3 axes, but got {self.modes}. Give one a spatial axis.")

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        *first, last = check_shape("modes", self.modes)
        shape = (2, *(2 * m - 1 for m in first), last, self.in_features, self.out_features)
        return draw(key, dtype, weight=(uniform(1 / math.sqrt(self.in_features)), shape))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        modes = check_shape("modes", self.modes)
        x, stretch = _on_grid(x, len(modes), self.in_features), 1 + self.padding
        least = tuple(math.ceil((2 * m - 1) / stretch) for m in modes)
        if any(size < needed for size, needed in zip(x.shape[1:-1], least, strict=True)):
            most = tuple(int(size * stretch + 1) // 2 for size in x.shape[1:-1])
            raise ShapeError(
                f"expects a grid of at least {least}, on which its modes differ, but got {x.shape[1:-1]}. "
                f"Use a finer grid, or at most {most} modes."
            )
        return fuse(None, spectral_conv, (x, params["weight"]), None, padding=self.padding), state


class WithGrid(Wrapper):
    """The layer `layer(concatenate(x, coordinates))`, for `x (batch, *space, in_features)` with `rank` spatial axes.

    Point i of an axis with n points has the coordinate i / n.
    """

    layer: Layer
    in_features: int = checked(check_size)
    rank: int = checked(check_size)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = _on_grid(x, self.rank, self.in_features)
        # The coordinates get the dtype that the layer computes in, so they neither widen it nor lose digits in it.
        dtype = jnp.result_type(x, *jax.tree.leaves(params), 0.0)
        axes = [jnp.asarray(np.arange(size) / size, dtype) for size in x.shape[1:-1]]
        coordinates = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1)
        coordinates = jnp.broadcast_to(coordinates, (*x.shape[:-1], self.rank))
        return self.layer(jnp.concatenate([x.astype(dtype), coordinates], axis=-1), params, state)


class FourierBlock(Layer):
    """The layer `activation(spectral(x) + pointwise(x))`."""

    spectral: Layer
    pointwise: Layer
    activation: ActivationLike = None

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        far, spectral = self.spectral(x, params["spectral"], state["spectral"])
        near, pointwise = self.pointwise(x, params["pointwise"], state["pointwise"])
        return fuse(self.activation, identity, (far + near,), None), {"spectral": spectral, "pointwise": pointwise}


class FourierNeuralOperator(Chain):
    """An operator between functions on one even grid, of any resolution (Li et al., 2021).

    It maps `(batch, *space, in_features)` to `(batch, *space, out_features)`. It is a Chain: a Dense layer lifts the
    input to `width` features; each of `layers` blocks adds a `SpectralConv` with `modes` to a Dense layer, and all
    but the last apply `activation`; an MLP with `2 * width` hidden features projects the result.

    By default, shifting the input around the grid shifts the output. That suits a periodic problem only. For a problem
    with boundaries, pass `grid=True` and a `padding` such as 0.25.

    Args:
        in_features: The number of input fields. It does not count the coordinates that `grid` adds.
        out_features: The number of output fields.
        width: The number of features in each block.
        modes: One entry for each of 1 to 3 spatial axes, as in `SpectralConv`.
        layers: The number of blocks.
        activation: The activation of the blocks and of the projection.
        grid: Append the coordinates to the input features. Point i of an axis with n points has the coordinate i / n.
        padding: Each `SpectralConv` sees zeros beyond the grid, over this fraction of each axis, from 0 to 1. So the
            two ends of an axis are no longer neighbours. The fraction is the same at every resolution.

    Params: `lift`; `block_1`, `block_2`, ..., each with `spectral` and `pointwise`; `project`.

    Examples:
        >>> model = lux.FourierNeuralOperator(1, 1, 8, 4, layers=2, grid=True, padding=0.25)
        >>> params, state = lux.setup(0, model)
        >>> [lux.predict(model, np.ones((2, size, 1)), params, state).shape for size in (16, 64)]
        [(2, 16, 1), (2, 64, 1)]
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
        in_features, out_features = check_size("in_features", in_features), check_size("out_features", out_features)
        width, activation = check_size("width", width), resolve(activation)
        activations = [activation] * (check_size("layers", layers) - 1) + [None]
        padding, rank = _check_padding("padding", padding), len(check_shape("modes", modes))
        blocks = {
            f"block_{number}": FourierBlock(
                SpectralConv(width, width, modes, padding=padding), Dense(width, width), own
            )
            for number, own in enumerate(activations, 1)
        }
        project = MLP((width, 2 * width, out_features), activation)
        lift: Layer = Dense(in_features, width)
        if check_flag("grid", grid):
            lift = WithGrid(Dense(in_features + rank, width), in_features, rank)
        super().__init__(lift=lift, **blocks, project=project)
