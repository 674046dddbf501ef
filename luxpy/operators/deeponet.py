"""Operators that take a function and query points: DeepONet, MIONet and NOMAD."""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from luxpy.backend.leaves import is_concrete
from luxpy.backend.platforms import is_for_gpu
from luxpy.core.calls import is_watched, origin_of
from luxpy.core.checks.inputs import as_array, as_tuple
from luxpy.core.checks.settings import check_flag, check_size
from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree, describe
from luxpy.core.value import checked
from luxpy.layers.basic import Child, as_layer
from luxpy.layers.containers import call_each, name_layers

# In multiply-adds. Folding the trunk's last layer adds two kernels to a step, each of which takes a GPU microseconds.
_LEAST_SAVING_ON_A_GPU = 2**25


class DeepONet(Layer):
    """An operator network: the inner product of `branch(u)`, from an input function, and `trunk(y)`, from a point.

    The input is `(u, y)`. `u (batch, ...)` holds each function's values at its sensors. The query points are
    `y (points, dim)` for all functions, or `y (batch, points, dim)` if each function has its own points. The
    output is `(batch, points)`, or `(batch, points, outputs)` where `outputs` is given (Lu et al., 2021).

    Args:
        branch: Maps `u` to `(batch, p)`, coefficients for all outputs, or to `(batch, outputs * p)`, a set for each.
        trunk: Maps `(..., dim)` to `(..., p)`, one basis for all outputs, or to `(..., outputs * p)`, one for each.
        outputs: The number of output fields. The branch, the trunk or both then give `outputs * p` features, which are
            read as `(outputs, p)`.
        use_bias: Add a learnable constant to each output.

    Params: `branch`, `trunk` and, if asked for, `bias`, of shape `()` or `(outputs,)`. State: `branch`, `trunk`.

    Examples:
        >>> model = lux.DeepONet(lux.MLP((100, 64, 32)), lux.MLP((1, 64, 32)))
        >>> s, state = model((jnp.ones((8, 100)), jnp.ones((50, 1))), *lux.setup(0, model))
        >>> s.shape
        (8, 50)
    """

    branch: Child = checked(as_layer)
    trunk: Child = checked(as_layer)
    _: KW_ONLY
    outputs: int | None = checked(check_size, default=None)
    use_bias: bool = checked(check_flag, default=False)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return super().init_params(key, dtype) | _bias(self, dtype)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        u, y = as_tuple(x, "u", "y")
        y = _query_points(y)
        coefficients, branch = self.branch(u, params["branch"], state["branch"])
        s, trunk = _expand(self, encoding(coefficients, "branch"), y, params, state)
        return s, {"branch": branch, "trunk": trunk}

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        return _functions_and_points(x)


class MIONet(Layer):
    """A DeepONet of several input functions: the product of their branches stands for its branch (Jin et al., 2022).

    The input is `(u1, u2, ..., y)` or `((u1, u2, ...), y)`, with one `u (batch, ...)` for each branch. All branches
    give the same number of features. The query points, the other arguments and the output are as in `DeepONet`.

    Params: `branches`, with `layer_1`, `layer_2`, ...; `trunk`; and, if asked for, `bias`. State: `branches`, `trunk`.

    Examples:
        >>> model = lux.MIONet([lux.MLP((100, 32)), lux.MLP((20, 32))], lux.MLP((1, 64, 32)))
        >>> s, state = model((jnp.ones((8, 100)), jnp.ones((8, 20)), jnp.ones((50, 1))), *lux.setup(0, model))
        >>> s.shape
        (8, 50)
    """

    branches: Sequence[Child]
    trunk: Child = checked(as_layer)
    _: KW_ONLY
    outputs: int | None = checked(check_size, default=None)
    use_bias: bool = checked(check_flag, default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.branches, tuple | list):
            raise StructureError(
                f"expects a list of layers for `branches`, but got {describe(self.branches)}. "
                "Give one for each input function."
            )
        self.branches = tuple(name_layers(self.branches, {}, least=1).values())

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return super().init_params(key, dtype) | _bias(self, dtype)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        if isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], tuple | list) and len(x[0]) == len(self.branches):
            x = (*x[0], x[1])
        *functions, y = as_tuple(x, *(f"u{index + 1}" for index in range(len(self.branches))), "y")
        y = _query_points(y)
        factors, branches = call_each(name_layers(self.branches, {}), functions, params["branches"], state["branches"])
        factors = [encoding(factor, "branches") for factor in factors]
        if len({factor.shape for factor in factors}) > 1:
            raise ShapeError(
                f"expects one shape from all its branches, but got {[factor.shape for factor in factors]}. "
                "Give each the same number of functions, and end each with the same width."
            )
        s, trunk = _expand(self, functools.reduce(jnp.multiply, factors), y, params, state)
        return s, {"branches": branches, "trunk": trunk}

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        return _functions_and_points(x)


class NOMAD(Layer):
    """An operator network with a nonlinear decoder: `decoder(concatenate(approximator(u), y))` (Seidman et al., 2022).

    The input is `(u, y)`, as in `DeepONet`, and the output is `(batch, points, outputs)`.

    Args:
        approximator: Maps `u` to `(batch, p)`.
        decoder: Maps `(batch, points, p + dim)` to `(batch, points, outputs)`.

    Params and state: `approximator`, `decoder`.

    Examples:
        >>> model = lux.NOMAD(lux.MLP((100, 64, 8)), lux.MLP((8 + 2, 64, 1)))
        >>> s, state = model((jnp.ones((4, 100)), jnp.ones((50, 2))), *lux.setup(0, model))
        >>> s.shape
        (4, 50, 1)
    """

    approximator: Child = checked(as_layer)
    decoder: Child = checked(as_layer)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        u, y = as_tuple(x, "u", "y")
        y = _query_points(y)
        code, approximator = self.approximator(u, params["approximator"], state["approximator"])
        code = encoding(code, "approximator")
        _check_batch(code, y)
        parts = [jnp.broadcast_to(part, (code.shape[0], y.shape[-2], part.shape[-1])) for part in (code[:, None], y)]
        s, decoder = self.decoder(jnp.concatenate(parts, axis=-1), params["decoder"], state["decoder"])
        return s, {"approximator": approximator, "decoder": decoder}

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        return _functions_and_points(x)


def encoding(features: Any, source: str) -> jax.Array:
    """Require one row of features for each input function."""
    features = as_array(features, f"one array from its {source}")
    if features.ndim != 2:
        raise ShapeError(
            f"expects shape (batch, features) from its {source}, but got {features.shape}. "
            "Give `u` a batch axis, and end a convolutional branch with Flatten or a global pool."
        )
    return features


def _query_points(y: Any) -> jax.Array:
    y = as_array(y)
    if y.ndim not in (2, 3):
        raise ShapeError(
            f"expects query points of shape (points, dim) or (batch, points, dim), but got {y.shape}. "
            "For points on a line, use `y[:, None]`."
        )
    return y


def _check_batch(features: jax.Array, y: jax.Array) -> None:
    if y.ndim == 3 and y.shape[0] != features.shape[0]:
        raise ShapeError(
            f"expects query points for each of {features.shape[0]} functions, but got them for {y.shape[0]}. "
            "Points that all functions share have the shape (points, dim)."
        )


def _functions_and_points(x: tuple[Any, ...]) -> list[Tree]:
    *functions, y = x
    return [(*(0 for _ in functions), 0 if np.ndim(y) == 3 else None), (*(None for _ in functions), -2)]


def _bias(net: DeepONet | MIONet, dtype: DTypeLike) -> Tree:
    return {"bias": jnp.zeros(net.outputs or (), dtype)} if net.use_bias else {}


def _expand(
    net: DeepONet | MIONet, coefficients: jax.Array, y: jax.Array, params: Tree, state: Tree
) -> tuple[jax.Array, Tree]:
    """Return the sum of the trunk's basis functions at `y` with these coefficients, and the trunk's state."""
    _check_batch(coefficients, y)
    basis, trunk = net.trunk(y, params["trunk"], state["trunk"])
    basis = as_array(basis, "one array from its trunk")
    if basis.shape[:-1] != y.shape[:-1]:
        raise ShapeError(
            f"expects features for each of {y.shape[:-1]} points from its trunk, but got shape {basis.shape}. "
            "Use layers that change the last axis only."
        )
    coefficients, basis, offset = _folded(coefficients, basis, net.outputs)
    s = _inner_product(coefficients, basis, net.outputs)
    s = s if offset is None else s + offset
    return s + params["bias"] if net.use_bias else s, trunk


def _folded(coefficients: jax.Array, basis: jax.Array, outputs: int | None) -> tuple[jax.Array, jax.Array, Any]:
    """Move the trunk's last layer to the coefficients, if it is affine and costs less there.

    As `c · (h W + b) = c Wᵀ · h + c · b`, the layer then runs once a function rather than once a point. The basis that
    the trunk gave is no longer used, so the compiler leaves it out. Return the coefficients, the basis and `c · b`.
    """
    origin = None if is_concrete(basis) or is_watched() else origin_of(basis)
    affine = origin and cast(Layer, origin.layer).lux_affine(origin.params, origin.state)
    if not (origin and affine and _folding_saves(coefficients, basis, len(affine[0]), outputs or 1)):
        return coefficients, basis, None
    (weight, bias), hidden = affine, as_array(origin.x)
    rows = coefficients.astype(jnp.result_type(coefficients, hidden))
    if outputs and basis.shape[-1] > rows.shape[-1]:  # each output has its own columns of the layer
        offset = None if bias is None else (rows @ bias.reshape(outputs, -1).T)[:, None]
        rows = jnp.einsum("bp,hop->boh", rows, weight.reshape(len(weight), outputs, -1))
        return rows.reshape(len(rows), -1), hidden, offset
    rows = rows.reshape(len(rows), outputs, -1) if outputs else rows
    offset = None if bias is None else (rows @ bias)[:, None]
    return (rows @ weight.T).reshape(len(rows), -1), hidden, offset


def _folding_saves(coefficients: jax.Array, basis: jax.Array, hidden: int, outputs: int) -> bool:
    """Compare the multiply-adds with and without folding."""
    (functions, width), (*points, features) = coefficients.shape, basis.shape
    p = min(width, features)
    if max(width, features) != outputs * p or not all(isinstance(n, int) for n in (functions, *points)):
        return False  # both are split among the outputs, a width is wrong, or an export has free sizes
    rows = functions * outputs
    folded = rows * hidden * (p + points[-1])
    plain = math.prod(points) * hidden * features + rows * points[-1] * p
    return plain - folded > (_LEAST_SAVING_ON_A_GPU if is_for_gpu() else 0)


def _inner_product(coefficients: jax.Array, basis: jax.Array, outputs: int | None) -> jax.Array:
    width, points = coefficients.shape[-1], "bn" if basis.ndim == 3 else "n"
    if outputs and outputs > 1 and basis.shape[-1] == outputs * width:
        return jnp.einsum(f"bp,{points}op->bno", coefficients, basis.reshape(*basis.shape[:-1], outputs, width))
    p, spare = divmod(width, outputs or 1)
    if spare or basis.shape[-1] not in (width, p):
        rule = (
            f"{outputs} * p features from its branch or its trunk, and p or {outputs} * p from the other"
            if outputs
            else "as many features from its branch as from its trunk"
        )
        raise ShapeError(
            f"expects {rule}, but got {width} and {basis.shape[-1]}. Change the width of the last layer of one of them."
        )
    if outputs is None:
        return jnp.einsum(f"bp,{points}p->bn", coefficients, basis)
    coefficients = coefficients.reshape(coefficients.shape[0], outputs, p)
    if basis.shape[-1] == p:
        return jnp.einsum(f"bop,{points}p->bno", coefficients, basis)
    return jnp.einsum(f"bop,{points}op->bno", coefficients, basis.reshape(*basis.shape[:-1], outputs, p))
