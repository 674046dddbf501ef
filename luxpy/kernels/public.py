"""The public functions of `luxpy.kernels`. Each checks its arguments, and calls a kernel that checks nothing."""

from typing import Any

import jax
import jax.numpy as jnp

from luxpy import activations as act
from luxpy.activations import ActivationLike
from luxpy.core.checks.attention import (
    Causal,
    check_causal,
    check_cudnn_inputs,
    check_cudnn_options,
    check_mask,
    check_real,
    check_sequences,
    warn_if_keys_are_hidden,
)
from luxpy.core.checks.dropout import check_axes, check_rate, mask_shape
from luxpy.core.checks.inputs import as_array, as_inexact, fits, with_axes, with_features, with_trailing
from luxpy.core.checks.norms import (
    check_channel_statistics,
    check_epsilon,
    check_group_statistics,
    check_normalized_shape,
    per_feature,
    with_channels,
)
from luxpy.core.checks.settings import as_key, check_flag, check_groups, check_number
from luxpy.core.checks.windows import (
    Padding,
    PerAxis,
    conv_options,
    with_space,
)
from luxpy.core.errors import ArgumentError, ShapeError, naming
from luxpy.kernels.attention import attend, attend_with_cudnn
from luxpy.kernels.conv import correlate
from luxpy.kernels.fused import fuse
from luxpy.kernels.masks import alpha_drop, drop
from luxpy.kernels.normalization import normalize_channels, normalize_groups, normalize_trailing


def check_bias(bias: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Require None, or a bias that broadcasts to the trailing axes of `shape` without enlarging it."""
    if bias is None:
        return None
    bias = as_array(bias)
    if not fits(bias.shape, shape):
        raise ShapeError(
            f"expects a bias that fits the last axes of {shape}, but got {bias.shape}. Give one a feature."
        )
    return bias


@naming("bias_activation")
def bias_activation(activation: ActivationLike, x: Any, bias: Any) -> jax.Array:
    """Return `activation(x + bias)`, for `x (..., features)` and `bias (features,)` or None.

    The identity keeps nothing for the backward pass. An activation whose derivative follows from its output (relu,
    sigmoid, tanh, ...) keeps only that output. Any other function goes through ordinary autodiff.
    """
    x = as_array(x)
    return fuse(activation, act.identity, (x,), check_bias(bias, x.shape))


@naming("fused_dense_bias_activation")
def fused_dense_bias_activation(activation: ActivationLike, x: Any, weight: Any, bias: Any) -> jax.Array:
    """Return `activation(x @ weight + bias)`, for `x (..., in)`, `weight (in, out)` and `bias (out,)` or None."""
    weight = as_array(weight)
    if weight.ndim != 2:
        raise ShapeError(f"expects a weight of shape (in, out), but got {weight.shape}. Pass a matrix.")
    x = with_features(x, weight.shape[0])
    return fuse(activation, jnp.matmul, (x, weight), check_bias(bias, (*x.shape[:-1], weight.shape[1])))


@naming("fused_conv_bias_activation")
def fused_conv_bias_activation(
    activation: ActivationLike,
    x: Any,
    weight: Any,
    bias: Any,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> jax.Array:
    """Return `activation(correlation(x, weight) + bias)`, over 1 to 3 spatial axes.

    The arrays are `x (batch, *space, in)`, `weight (*kernel, in / groups, out)` and `bias (out,)` or None, and their
    dtypes promote as in JAX. The options are those of `Conv`.

    Examples:
        >>> x, difference = jnp.array([1.0, 4.0, 9.0]).reshape(1, 3, 1), jnp.array([-1.0, 1.0]).reshape(2, 1, 1)
        >>> lux.kernels.fused_conv_bias_activation(None, x, difference, None, padding="circular").ravel().tolist()
        [3.0, 5.0, -8.0]
    """
    weight = as_array(weight)
    if not 3 <= weight.ndim <= 5 or 0 in weight.shape:
        raise ShapeError(
            f"expects a weight of shape (*kernel, in / groups, out), but got {weight.shape}. "
            "Give it 1 to 3 spatial axes, and leave no axis empty."
        )
    rank, groups = weight.ndim - 2, check_groups(groups, out=weight.shape[-1])
    x = with_space(x, rank, groups * weight.shape[-2])
    options = conv_options(x, weight.shape[:-2], stride, padding, dilation)
    return fuse(activation, correlate, (x, weight), check_bias(bias, weight.shape[-1:]), groups=groups, **options)


@naming("dropout")
def dropout(key: Any, x: Any, rate: float, *, shared_axes: int | tuple[int, ...] = ()) -> jax.Array:
    """Zero each entry of `x` with probability `rate`, and divide the rest by `1 - rate` (Srivastava et al., 2014).

    The mask is the same all along each of `shared_axes`, and the same `key` gives the same mask.

    Examples:
        >>> np.unique(lux.kernels.dropout(jax.random.key(0), jnp.ones(100), 0.5)).tolist()
        [0.0, 2.0]
    """
    key, x, rate = as_key(key), as_inexact(x), check_rate(rate)
    shape = mask_shape(x.shape, check_axes(shared_axes))
    return drop(key, x, rate, shape) if rate else x


@naming("alpha_dropout")
def alpha_dropout(key: Any, x: Any, rate: float) -> jax.Array:
    """Set each entry of `x` to selu's lower limit with probability `rate` (Klambauer et al., 2017).

    The result is then scaled and shifted, so that an input of mean 0 and variance 1 keeps both.
    """
    key, x, rate = as_key(key), as_inexact(x), check_rate(rate)
    return alpha_drop(key, x, rate) if rate else x


def _channel_norm(
    x: Any,
    affine: tuple[Any, Any],
    running: tuple[Any, Any],
    activation: ActivationLike,
    *,
    per_sample: bool,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[jax.Array, Any, Any]:
    x = with_channels(x, 3 if per_sample else 1)
    momentum, epsilon = check_number("momentum", momentum, "[0, 1]"), check_epsilon(epsilon)
    scale, bias, mean, variance = per_feature(
        x.shape[-1:], scale=affine[0], bias=affine[1], running_mean=running[0], running_var=running[1]
    )
    if (mean is None) != (variance is None):
        raise ArgumentError("expects both `running_mean` and `running_var` or neither, but got one. Give the other.")
    if check_flag("training", training) or mean is None:
        check_channel_statistics(x, (mean, variance), per_sample=per_sample, momentum=momentum)
    options: dict[str, Any] = {"per_sample": per_sample, "training": training, "momentum": momentum, "epsilon": epsilon}
    return normalize_channels(x, (scale, bias), (mean, variance), activation, **options)


@naming("batch_norm")
def batch_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    *,
    activation: ActivationLike = None,
    training: bool = True,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
) -> tuple[jax.Array, Any, Any]:
    """Normalize each channel of `x (batch, ..., channels)` over all other axes (Ioffe and Szegedy, 2015).

    Returns `(y, running_mean, running_var)`, with `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)`.
    The four arrays after `x` are each `(channels,)` or None.

    In training, or with no running statistics, `mean` and `var` are the input's own. Training moves each running
    statistic by `momentum` towards the batch's, with the unbiased variance. They keep their dtype, and no gradient
    flows through them. Training warns if that dtype is too coarse for the momentum, as half precision is.

    Examples:
        >>> y, mean, var = lux.kernels.batch_norm([[1.0], [3.0]], None, None, [0.0], [1.0], momentum=0.5, epsilon=0)
        >>> y.round(3).tolist(), mean.tolist(), var.tolist()
        ([[-1.0], [1.0]], [1.0], [1.5])
    """
    options: dict[str, Any] = {"training": training, "momentum": momentum, "epsilon": epsilon}
    return _channel_norm(x, (scale, bias), (running_mean, running_var), activation, per_sample=False, **options)


@naming("instance_norm")
def instance_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    *,
    activation: ActivationLike = None,
    training: bool = True,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
) -> tuple[jax.Array, Any, Any]:
    """Normalize each sample's channels of `x (batch, *space, channels)` over space (Ulyanov et al., 2016).

    Arguments and results are those of `batch_norm`. The running statistics follow the mean of the samples' own.
    """
    options: dict[str, Any] = {"training": training, "momentum": momentum, "epsilon": epsilon}
    return _channel_norm(x, (scale, bias), (running_mean, running_var), activation, per_sample=True, **options)


@naming("group_norm")
def group_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    groups: int,
    activation: ActivationLike = None,
    epsilon: float = 1e-5,
) -> jax.Array:
    """Normalize each sample of `x (batch, ..., channels)` within `groups` runs of channels (Wu and He, 2018).

    Returns `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`; `scale` and `bias` are `(channels,)` or None.
    """
    x = with_channels(x, 2)
    groups = check_groups(groups, channels=x.shape[-1])
    check_group_statistics(x, groups)
    scale, bias = per_feature(x.shape[-1:], scale=scale, bias=bias)
    return normalize_groups(x, scale, bias, activation, groups=groups, epsilon=check_epsilon(epsilon))


@naming("layer_norm")
def layer_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    shape: int | tuple[int, ...] | None = None,
    activation: ActivationLike = None,
    epsilon: float = 1e-5,
) -> jax.Array:
    """Normalize `x (..., *shape)` over its trailing `shape`, by default the last axis (Ba et al., 2016).

    Returns `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`; `scale` and `bias` are of `shape`, or None.
    """
    x = as_inexact(x)
    shape = check_normalized_shape(x.shape[-1:] if shape is None else shape, center=True)
    x, epsilon = with_trailing(x, shape), check_epsilon(epsilon)
    scale, bias = per_feature(shape, scale=scale, bias=bias)
    return normalize_trailing(x, scale, bias, activation, rank=len(shape), center=True, epsilon=epsilon)


@naming("scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    dropout: float = 0.0,
    key: Any = None,
    return_scores: bool = False,
    cudnn: bool = False,
) -> Any:
    """Return `softmax(scale * q @ k.T) @ v` for each sample and head (Vaswani et al., 2017).

    The result is `(batch, q, heads, value_features)`. The softmax and the sums are taken in float32 at least.
    A query whose largest logit overflows gives NaN.

    Args:
        q: The queries, `(batch, q, heads, features)`.
        k: The keys, `(batch, kv, heads, features)`.
        v: The values, `(batch, kv, heads, value_features)`. Masked ones must be finite too.
        mask: Booleans that broadcast to `(batch, heads, q, kv)`, true where a query may see a key. A query that may
            see none gives zeros, in the result and in the scores. A 2-D mask is `(q, kv)`, and warns if it could also
            be `(batch, kv)`.
        causal: `True` lets query i see only the keys up to i, and warns if there are fewer queries than keys. `"end"`
            aligns the last query with the last key, so query i sees the keys up to `i + kv - q`.
        scale: By default `1 / sqrt(features)`.
        dropout: The probability of dropping each score. It needs the random `key`.
        return_scores: Give `(y, scores)`, with the weights `(batch, heads, q, kv)` that were applied, after dropout.
        cudnn: On an NVIDIA GPU, use cuDNN's fused kernel, which has a first-order reverse gradient only. It needs
            float16 or bfloat16, a multiple of 8 features up to 128 in q, k and v alike, a positive `scale`, and
            neither `dropout` nor `return_scores`. With a mask or an odd length, a query whose logits could pass 1.6e4
            in float16, or 1e12 in bfloat16, gives NaN. Other devices use the plain formula.

    Examples:
        >>> q = k = jnp.zeros((1, 2, 1, 4))
        >>> v = jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
        >>> lux.kernels.scaled_dot_product_attention(q, k, v, causal=True).ravel().tolist()
        [2.0, 3.0]
    """
    q, k, v = (as_inexact(with_axes(x, "batch", "time", "heads", "features")) for x in (q, k, v))
    check_sequences(q, k, v)
    check_real(q, k, v)
    if q.shape[2:] != k.shape[2:] or v.shape[2] != q.shape[2]:
        raise ShapeError(
            f"expects q, k and v with as many heads, and q and k with as many features, but got shapes {q.shape}, "
            f"{k.shape} and {v.shape}. Lay each out as (batch, time, heads, features)."
        )
    if (rate := check_rate(dropout, "dropout")) and key is None:
        raise ArgumentError("expects a random `key` for dropout, but got None. Pass one, or dropout=0 in test mode.")
    if (causal := check_causal(causal)) is True:
        warn_if_keys_are_hidden(q.shape[1], k.shape[1])
    mask = check_mask(mask, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    scale = q.shape[-1] ** -0.5 if scale is None else check_number("scale", scale)
    return_scores = check_flag("return_scores", return_scores)
    if check_flag("cudnn", cudnn):
        check_cudnn_options(rate, return_scores)
        check_cudnn_inputs(q, k, v, scale)
        return attend_with_cudnn(q, k, v, mask, causal=causal, scale=scale)
    key = as_key(key) if rate else None
    y, scores = attend(q, k, v, mask, key, causal=causal, scale=scale, rate=rate, return_scores=return_scores)
    return (y, scores) if return_scores else y
