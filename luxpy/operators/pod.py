"""The POD-DeepONet of Lu et al. (2022)."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from luxpy.core.checks.settings import check_size
from luxpy.core.errors import ArgumentError, ShapeError, StructureError, naming
from luxpy.core.layer import Layer
from luxpy.core.model import setup
from luxpy.core.trees import Tree
from luxpy.layers.basic import LayerLike, as_layer
from luxpy.layers.constant import Constant, real_array
from luxpy.operators.deeponet import encoding


class PODDeepONet(Layer):
    """A DeepONet whose trunk is a fixed basis on a fixed grid: `mean + branch(u) @ basis` (Lu et al., 2022).

    It maps `u (batch, ...)` to `(batch, *grid)`, and takes no query points. `from_snapshots` finds the basis.

    Args:
        branch: Maps `u` to `(batch, modes)`.
        basis: `(modes, *grid)`.
        mean: `(*grid,)`.

    Params: `branch`. State: `branch`, `basis` and `mean`, so that no optimizer changes the last two.

    Examples:
        >>> u, y, s = lux.datasets.antiderivative(50, points=30)
        >>> model, params, state = lux.PODDeepONet.from_snapshots(0, lux.MLP((100, 32, 8)), s, 8)
        >>> model(u, params, state)[0].shape
        (50, 30)
    """

    branch: Layer
    basis: Constant
    mean: Constant

    def __init__(self, branch: LayerLike, basis: ArrayLike, mean: ArrayLike) -> None:
        self.branch = as_layer(branch, "branch")
        self.basis, self.mean = Constant(real_array("basis", basis)), Constant(real_array("mean", mean))
        if not self.mean.shape or self.basis.shape[1:] != self.mean.shape:
            raise ShapeError(
                f"expects a basis of shape (modes, *grid) and a mean of shape (*grid,), but got {self.basis.shape} and "
                f"{self.mean.shape}. PODDeepONet.from_snapshots makes both."
            )

    @classmethod
    @naming("PODDeepONet.from_snapshots")
    def from_snapshots(
        cls, seed: Any, branch: LayerLike, snapshots: ArrayLike, modes: int, *, dtype: DTypeLike = jnp.float32
    ) -> tuple[Self, Tree, Tree]:
        """Return the model, params and state for the leading `modes` of `snapshots (count, *grid)`.

        The snapshots are the training targets; keep the test targets out. The basis holds their principal
        components about their mean. These are orthogonal, and each is as long as the standard deviation along it, so
        that the branch has coefficients of unit variance to learn. `seed` and `dtype` are as in `setup`.
        """
        snapshots, modes = real_array("snapshots", snapshots), check_size("modes", modes)
        if snapshots.ndim < 2:
            raise ShapeError(f"expects snapshots of shape (count, *grid), but got {snapshots.shape}. Stack several.")
        count, *grid = snapshots.shape
        if modes > (most := min(count, math.prod(grid))):
            raise ArgumentError(
                f"expects at most {most} modes from snapshots of shape {snapshots.shape}, but got {modes}. "
                "Ask for fewer, or give more snapshots."
            )
        mean = snapshots.mean(axis=0)
        _, lengths, directions = np.linalg.svd((snapshots - mean).reshape(count, -1), full_matrices=False)
        basis = directions[:modes] * lengths[:modes, None] / math.sqrt(count)
        basis *= np.sign(basis[np.arange(modes), np.abs(basis).argmax(axis=1)])[:, None]  # SVD leaves signs open
        model = cls(branch, basis.reshape(modes, *grid), mean)
        return model, *setup(seed, model, dtype=dtype)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return super().init_state(key, dtype) | {"basis": self.basis.array(dtype), "mean": self.mean.array(dtype)}

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        try:
            coefficients, branch = self.branch(x, params["branch"], state["branch"])
        except StructureError as error:
            if isinstance(x, tuple):
                error.add_note("PODDeepONet takes `u` alone, with no query points: its grid is that of its basis.")
            raise
        coefficients, modes = encoding(coefficients, "branch"), self.basis.shape[0]
        if coefficients.shape[1] != modes:
            raise ShapeError(
                f"expects {modes} features from its branch, one for each mode, but got {coefficients.shape[1]}. "
                "Change the width of the branch's last layer."
            )
        return jnp.tensordot(coefficients, state["basis"], 1) + state["mean"][None], {**state, "branch": branch}
