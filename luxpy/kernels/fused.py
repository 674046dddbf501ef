"""The bias and activation that end a layer, as one compiled kernel that keeps little for the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from luxpy import activations as act
from luxpy.activations import Activation, ActivationLike, resolve
from luxpy.core.dtypes import full_precision, is_half, widened
from luxpy.kernels.slopes import times_slope

# The tangent of an activation's output, from that output `y` and its input's tangent `t`.
_TANGENTS: dict[Activation, Callable[[jax.Array, jax.Array], jax.Array]] = {
    act.relu: lambda y, t: jnp.where(y > 0, t, 0),
    act.relu6: lambda y, t: jnp.where((y > 0) & (y < 6), t, 0),
    act.leaky_relu: lambda y, t: jnp.where(y >= 0, t, 0.01 * t),
    act.elu: lambda y, t: t * jnp.where(y > 0, 1, y + 1),
    act.celu: lambda y, t: t * jnp.where(y > 0, 1, y + 1),
    act.selu: lambda y, t: t * jnp.where(y > 0, act.SELU_SCALE, y + act.SELU_SCALE * act.SELU_ALPHA),
    act.sigmoid: lambda y, t: t * (y * (1 - y)),
    act.log_sigmoid: lambda y, t: t * -jnp.expm1(y),
    act.hard_sigmoid: lambda y, t: jnp.where((y > 0) & (y < 1), t / 6, 0),
    act.tanh: lambda y, t: t * ((1 - y) * (1 + y)),
    act.softplus: lambda y, t: t * -jnp.expm1(-y),
}

# For these, automatic differentiation would keep several arrays. On a grid, where memory is short, they are computed
# again from the input. Points are spared that, since `jax.experimental.jet` cannot pass through `jax.checkpoint`.
_FROM_INPUT = act.gelu, act.gelu_erf, act.swish, act.mish, act.lisht, act.logcosh


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))  # custom_vjp would rule out forward mode
def _from_output(activation: Activation, x: jax.Array) -> jax.Array:
    if activation is act.sigmoid and not jnp.iscomplexobj(x):
        # On a GPU, XLA puts an activation into the kernel of the product before it only if the formula reads each value
        # once. JAX's formula does not. Where this exponential overflows, the result is 0, as it should be.
        return (1 / (1 + jnp.exp(-widened(x)))).astype(x.dtype)
    return activation(x)


@_from_output.defjvp
def _from_output_jvp(activation: Activation, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    y = _from_output(activation, *primals)
    # With the plain formula JAX would keep the slope: a second array, since the next layer keeps y anyway.
    if getattr(jax.config, "jax_remat3", True):  # this checkpoint cannot be transposed, and will outlive its flag
        return y, times_slope(_TANGENTS[activation], y, *tangents)
    return y, jax.checkpoint(_TANGENTS[activation], prevent_cse=False)(y, *tangents)


def activate(activation: Activation | None, x: jax.Array) -> jax.Array:
    """Apply a resolved activation, keeping only its output or its input for the backward pass where it can."""
    if activation is None:
        return x
    if any(activation is known for known in _TANGENTS) and jnp.issubdtype(x.dtype, jnp.inexact):
        return _from_output(activation, x)
    if any(activation is known for known in _FROM_INPUT) and x.ndim >= 4:
        return jax.checkpoint(activation)(x)
    return activation(x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(activation: Activation | None, linear: Any, options: Any, operands: Any, bias: Any) -> jax.Array:
    with full_precision():
        y = linear(*operands, **dict(options))
    return activate(activation, y if bias is None else _plus_bias(y, bias))


def _plus_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    bias, dtype = jax.lax.broadcast_to_rank(bias, y.ndim), jnp.result_type(y, bias)
    if not is_half(dtype):
        return y + bias
    # The gradient of the bias is a sum over the batch, which JAX takes in the dtype of this broadcast.
    return y + jnp.broadcast_to(widened(bias), y.shape).astype(dtype)


def fuse(activation: ActivationLike, linear: Any, operands: tuple[Any, ...], bias: Any, **options: Any) -> jax.Array:
    """Return `activation(linear(*operands, **options) + bias)` from one compiled kernel.

    `linear` is a module-level function and `options` are hashable, so that the kernel is compiled once.
    """
    activation = resolve(activation)
    if activation is None or any(activation is known for known in act.BY_NAME.values()):
        return _compiled(activation, linear, tuple(options.items()), operands, bias)
    # A user's function may close over values that change, so it stays out of the cache of compiled kernels.
    return activation(_compiled(None, linear, tuple(options.items()), operands, bias))
