"""The Fourier neural operator of Li et al. (2021)."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from luxpy.activations import ActivationLike, gelu, identity, resolve
from luxpy.core.checks.inputs import as_array, with_features
from luxpy.core.checks.settings import check_shape, check_size
from luxpy.core.errors import ArgumentError, ShapeError
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.kernels.fused import fuse
from luxpy.kernels.spectral import spectral_conv
from luxpy.layers.containers import MLP, Chain
from luxpy.layers.linear import Dense
from luxpy.layers.weights import draw, uniform


class SpectralConv(Layer):
    """A periodic convolution that multiplies each low Fourier mode by its own matrix, and drops the other modes.

    It maps `(batch, *space, in_features)` to `(batch, *space, out_features)`, in 1 to 3 dimensions. The grid is even
    and leaves out the end of the period. The same params serve every resolution (Li et al., 2021).

    Args:
        modes: One entry a spatial axis; an int means one axis. An entry m keeps the frequencies from 1 - m to m - 1,
            and needs 2 m - 1 or more grid points.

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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(check_shape("modes", self.modes)) <= 3:
            raise ArgumentError(f"expects `modes` for 1 to 3 axes, but got {self.modes}. Give one a spatial axis.")

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        *first, last = check_shape("modes", self.modes)
        shape = (2, *(2 * m - 1 for m in first), last, self.in_features, self.out_features)
        return draw(key, dtype, weight=(uniform(1 / math.sqrt(self.in_features)), shape))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x, modes = as_array(x), check_shape("modes", self.modes)
        if x.ndim != len(modes) + 2:
            raise ShapeError(
                f"expects shape (batch, {', '.join('xyz'[: len(modes)])}, features), but got {x.shape}. "
                "Give `modes` one entry a spatial axis, and the input a batch axis and a feature axis."
            )
        x, least = with_features(x, self.in_features), tuple(2 * m - 1 for m in modes)
        if any(size < needed for size, needed in zip(x.shape[1:-1], least, strict=True)):
            raise ShapeError(
                f"expects a grid of at least {least}, on which its modes differ, but got {x.shape[1:-1]}. "
                f"Use a finer grid, or at most {tuple((size + 1) // 2 for size in x.shape[1:-1])} modes."
            )
        return fuse(None, spectral_conv, (x, params["weight"]), None), state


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

    Shifting the input around the grid shifts the output. Where a problem is not periodic, or depends on the place,
    give the coordinates as further input features.

    Params: `lift`; `block_1`, `block_2`, ..., each with `spectral` and `pointwise`; `project`.

    Examples:
        >>> model = lux.FourierNeuralOperator(1, 1, 8, 4, layers=2)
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
    ) -> None:
        in_features, out_features = check_size("in_features", in_features), check_size("out_features", out_features)
        width, activation = check_size("width", width), resolve(activation)
        activations = [activation] * (check_size("layers", layers) - 1) + [None]
        blocks = {
            f"block_{number}": FourierBlock(SpectralConv(width, width, modes), Dense(width, width), own)
            for number, own in enumerate(activations, 1)
        }
        project = MLP((width, 2 * width, out_features), activation)
        super().__init__(lift=Dense(in_features, width), **blocks, project=project)
