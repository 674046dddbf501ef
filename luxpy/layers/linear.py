"""`Dense`, `Scale` and `Bilinear`: layers that are linear in each input, followed by a bias and an activation."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.activations import ActivationLike, resolve
from luxpy.core.checks.inputs import as_array, as_tuple, with_features, with_trailing
from luxpy.core.checks.settings import check_flag, check_shape, check_size
from luxpy.core.errors import ShapeError
from luxpy.core.layer import Initializer, Layer
from luxpy.core.padded import stepwise
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.kernels.fused import fuse
from luxpy.layers.weights import check_initializer, draw, kaiming_uniform, uniform


class Dense(Layer):
    """The fully connected layer `activation(x @ weight + bias)`.

    - Input: an array `(..., in_features)`, with any number of leading axes. A `Padded` is mapped at each time step.
    - Output: an array `(..., out_features)`.
    - Params: `weight (in_features, out_features)` and `bias (out_features,)`.
    - State: none.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        activation: A function such as `lux.tanh`, or its name. `None` applies no activation.
        use_bias: Whether the layer adds a bias.
        init_weight: A function `(key, shape, dtype)` that draws the weight. By default the weight is uniform within
            `±gain * sqrt(3 / in_features)`, where the gain depends on the activation (He et al., 2015).
        init_bias: A function `(key, shape, dtype)` that draws the bias. By default the bias is uniform within
            `±1 / sqrt(in_features)`.

    Examples:
        >>> model = lux.Dense(3, 2, lux.relu)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.ones((5, 3)), params, state)
        >>> y.shape
        (5, 2)
    """

    in_features: int = checked(check_size)
    out_features: int = checked(check_size)
    activation: ActivationLike = checked(resolve, default=None)
    _: KW_ONLY
    use_bias: bool = checked(check_flag, default=True)
    init_weight: Initializer | None = checked(check_initializer, default=None)
    init_bias: Initializer | None = checked(check_initializer, default=None)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        init_weight = self.init_weight or kaiming_uniform(self.activation, self.in_features)
        init_bias = self.init_bias or uniform(1 / math.sqrt(self.in_features))
        return draw(
            key,
            dtype,
            weight=(init_weight, (self.in_features, self.out_features)),
            bias=(init_bias, (self.out_features,)) if self.use_bias else None,
        )

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = with_features(x, self.in_features)
        return fuse(self.activation, jnp.matmul, (x, params["weight"]), params.get("bias")), state

    def lux_affine(self, params: Tree, state: Tree) -> tuple[jax.Array, jax.Array | None] | None:
        return (params["weight"], params.get("bias")) if self.activation is None else None


class Scale(Layer):
    """The elementwise layer `activation(x * weight + bias)`.

    - Input: an array whose trailing axes fit `shape`. A `Padded` is mapped at each time step.
    - Output: an array with the shape of the input.
    - Params: `weight` and `bias`, both of shape `shape`.
    - State: none.

    Args:
        shape: The shape of the weight, which broadcasts against the input's trailing axes. One integer is the size of
            the last axis.
        activation: A function such as `lux.tanh`, or its name. `None` applies no activation.
        use_bias: Whether the layer adds a bias.
        init_weight: A function `(key, shape, dtype)` that draws the weight. By default the weight is all ones.
        init_bias: A function `(key, shape, dtype)` that draws the bias. By default the bias is zero.

    Examples:
        >>> model = lux.Scale(2, use_bias=False)
        >>> y, state = model(jnp.ones((1, 2)), {"weight": jnp.array([2.0, 3.0])}, {})
        >>> y.tolist()
        [[2.0, 3.0]]
    """

    shape: int | tuple[int, ...] = checked(check_shape)
    activation: ActivationLike = checked(resolve, default=None)
    _: KW_ONLY
    use_bias: bool = checked(check_flag, default=True)
    init_weight: Initializer | None = checked(check_initializer, default=None)
    init_bias: Initializer | None = checked(check_initializer, default=None)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        shape = check_shape("shape", self.shape)
        return draw(
            key,
            dtype,
            weight=(self.init_weight or jax.nn.initializers.ones, shape),
            bias=(self.init_bias or jax.nn.initializers.zeros, shape) if self.use_bias else None,
        )

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = with_trailing(x, check_shape("shape", self.shape), broadcast=True)
        return fuse(self.activation, _scaled, (x, params["weight"]), params.get("bias")), state


class Bilinear(Layer):
    """The layer with two inputs whose output `k` is `activation(a @ weight[:, :, k] @ b + bias[k])`.

    - Input: a tuple of arrays `a (..., in1_features)` and `b (..., in2_features)` with the same leading axes. If the
      two sizes are equal, a single array may be passed, and is used as both `a` and `b`.
    - Output: an array `(..., out_features)`.
    - Params: `weight (in1_features, in2_features, out_features)` and `bias (out_features,)`.
    - State: none.

    Args:
        in1_features: The size of the last axis of `a`.
        in2_features: The size of the last axis of `b`.
        out_features: The size of the output's last axis.
        activation: A function such as `lux.tanh`, or its name. `None` applies no activation.
        use_bias: Whether the layer adds a bias.
        init_weight: A function `(key, shape, dtype)` that draws the weight. By default the weight is uniform within
            `±1 / sqrt(in1_features)`.
        init_bias: A function `(key, shape, dtype)` that draws the bias. By default the bias is uniform within the same
            bounds.

    Examples:
        >>> model = lux.Bilinear(3, 4, 2)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model((jnp.ones((5, 3)), jnp.ones((5, 4))), params, state)
        >>> y.shape
        (5, 2)
    """

    in1_features: int = checked(check_size)
    in2_features: int = checked(check_size)
    out_features: int = checked(check_size)
    activation: ActivationLike = checked(resolve, default=None)
    _: KW_ONLY
    use_bias: bool = checked(check_flag, default=True)
    init_weight: Initializer | None = checked(check_initializer, default=None)
    init_bias: Initializer | None = checked(check_initializer, default=None)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        default = uniform(1 / math.sqrt(self.in1_features))
        return draw(
            key,
            dtype,
            weight=(self.init_weight or default, (self.in1_features, self.in2_features, self.out_features)),
            bias=(self.init_bias or default, (self.out_features,)) if self.use_bias else None,
        )

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        if not isinstance(x, tuple) and self.in1_features == self.in2_features:
            x = (as_array(x),) * 2
        a, b = as_tuple(x, "a", "b")
        a = with_features(a, self.in1_features, "features of a")
        b = with_features(b, self.in2_features, "features of b")
        if a.shape[:-1] != b.shape[:-1]:
            raise ShapeError(
                f"expects a and b with the same leading axes, but got shapes {a.shape} and {b.shape}. "
                "Pass one row of b per row of a, or repeat the smaller input with jnp.broadcast_to."
            )
        return fuse(self.activation, _bilinear, (a, b, params["weight"]), params.get("bias")), state


def _scaled(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x * jax.lax.broadcast_to_rank(weight, x.ndim)


def _bilinear(a: jax.Array, b: jax.Array, weight: jax.Array) -> jax.Array:
    # Promote before multiplying, because the product of two integer inputs could overflow.
    dtype = jnp.result_type(a, b, weight)
    return jnp.einsum("...i,...j,ijk->...k", a.astype(dtype), b.astype(dtype), weight)
