"""Layers that bring their input to mean 0 and variance 1, and then scale and shift it."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.activations import ActivationLike, resolve
from luxpy.core.checks.inputs import as_inexact, with_features, with_trailing
from luxpy.core.checks.norms import (
    check_channel_statistics,
    check_epsilon,
    check_group_statistics,
    check_normalized_shape,
    with_channels,
    with_real_steps,
)
from luxpy.core.checks.settings import check_flag, check_groups, check_number, check_shape, check_size
from luxpy.core.errors import ShapeError
from luxpy.core.layer import Layer
from luxpy.core.modes import Mode
from luxpy.core.padded import Padded, stepwise
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.kernels.normalization import normalize_channels, normalize_groups, normalize_trailing


def _affine(shape: int | tuple[int, ...], dtype: DTypeLike, *, scale: bool, bias: bool) -> Tree:
    return ({"scale": jnp.ones(shape, dtype)} if scale else {}) | ({"bias": jnp.zeros(shape, dtype)} if bias else {})


class _ChannelNorm(Layer):
    features: int = checked(check_size)
    activation: ActivationLike = checked(resolve, default=None)
    _: KW_ONLY
    affine: bool = checked(check_flag, default=True)
    track_stats: bool = checked(check_flag, default=True)
    epsilon: float = checked(check_epsilon, default=1e-05)
    momentum: float = checked(check_number, default=0.1, interval="[0, 1]")

    _per_sample: ClassVar[bool]

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return _affine(self.features, dtype, scale=self.affine, bias=self.affine)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        if not self.track_stats:
            return {}
        mean, variance = jnp.zeros(self.features, dtype), jnp.ones(self.features, dtype)
        return {"running_mean": mean, "running_var": variance, "mode": Mode()}

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        return self._lux_normalize(x, params, state)

    def _lux_normalize(self, x: Any, params: Tree, state: Tree, mask: jax.Array | None = None) -> tuple[Any, Tree]:
        training = self.track_stats and state["mode"].training
        x = with_channels(with_features(x, self.features, "channels"), 3 if self._per_sample else 1)
        running = state.get("running_mean"), state.get("running_var")
        if training or not self.track_stats:
            check_channel_statistics(x, running, per_sample=self._per_sample, momentum=self.momentum)
            x = x if mask is None else with_real_steps(x, mask)
        y, mean, variance = normalize_channels(
            x,
            (params.get("scale"), params.get("bias")),
            running,
            self.activation,
            per_sample=self._per_sample,
            training=training,
            momentum=self.momentum,
            epsilon=self.epsilon,
            mask=mask,
        )
        return y, {**state, "running_mean": mean, "running_var": variance} if training else state


class BatchNorm(_ChannelNorm):
    """Normalizes each channel over the batch and all spatial axes (Ioffe and Szegedy, 2015).

    It maps `(batch, ..., features)` to `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, of that shape.
    Train mode uses the batch's own statistics, so it needs more than one value a channel. Test mode uses the running
    ones, and takes any leading axes, or none. In a `Padded`, only the real steps count in the statistics.

    Args:
        affine: Whether there are `scale` and `bias`.
        track_stats: Whether there are running statistics. Without them, test mode uses the batch's own too.
        momentum: The weight of the new batch: `running = (1 - momentum) * running + momentum * batch`, as in
            PyTorch. Flax's momentum is one minus this.

    Params: `scale` (ones) and `bias` (zeros), both `(features,)`.

    State: `running_mean` (zeros) and `running_var` (ones; it follows the unbiased variance), both `(features,)`,
    and `mode`. They keep their dtype and get no gradient. In half precision they stall, so training warns: keep
    them in float32 with `state = lux.f32(state)`.

    Examples:
        >>> model = lux.BatchNorm(1, momentum=0.5)
        >>> y, state = model(jnp.array([[1.0], [3.0]]), *lux.setup(0, model))
        >>> state["running_mean"].tolist(), state["running_var"].tolist()
        ([1.0], [1.5])
    """

    _per_sample = False

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        # With the mask for its statistics, the rest of the work treats each step alone.
        return stepwise(self._lux_normalize)(x, params, state, x.mask if isinstance(x, Padded) else None)


class InstanceNorm(_ChannelNorm):
    """Normalizes each channel of each sample over the spatial axes (Ulyanov et al., 2016).

    It maps `(batch, *space, features)`, with at least one spatial axis, to that shape. The arguments are BatchNorm's,
    but `affine` and `track_stats` are off by default.

    Params: with `affine`, `scale` and `bias`, both `(features,)`.

    State: with `track_stats`, as BatchNorm's. The running statistics follow the mean of the samples' own, and test
    mode uses them.
    """

    _: KW_ONLY
    affine: bool = False
    track_stats: bool = False

    _per_sample = True


class GroupNorm(Layer):
    """Normalizes each sample over space and each of `groups` runs of adjacent channels (Wu and He, 2018).

    It maps `(batch, ..., features)` to `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, of that shape.

    Params: with `affine`, `scale` (ones) and `bias` (zeros), both `(features,)`. No state.
    """

    features: int = checked(check_size)
    groups: int
    activation: ActivationLike = checked(resolve, default=None)
    _: KW_ONLY
    affine: bool = checked(check_flag, default=True)
    epsilon: float = checked(check_epsilon, default=1e-05)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.groups = check_groups(self.groups, features=self.features)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return _affine(self.features, dtype, scale=self.affine, bias=self.affine)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_channels(with_features(x, self.features, "channels"), 2)
        check_group_statistics(x, self.groups)
        scale, bias = params.get("scale"), params.get("bias")
        return normalize_groups(x, scale, bias, self.activation, groups=self.groups, epsilon=self.epsilon), state


class _TrailingNorm(Layer):
    shape: int | tuple[int, ...]
    activation: ActivationLike = checked(resolve, default=None)
    _: KW_ONLY
    affine: bool = checked(check_flag, default=True)
    epsilon: float = checked(check_epsilon, default=1e-05)

    _center: ClassVar[bool]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.shape = check_normalized_shape(self.shape, center=self._center)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return _affine(self.shape, dtype, scale=self.affine, bias=self.affine and self._center)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        if isinstance(x, Padded) and 0 < x.values.ndim - 2 < len(check_shape("shape", self.shape)):
            raise ShapeError(
                f"expects a `shape` within one step of the padded values {x.values.shape}, but got {self.shape}, "
                f"which would count the padding in its statistics. Use {x.values.shape[2:]}."
            )
        return self._lux_normalize(x, params, state)

    @stepwise
    def _lux_normalize(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        shape = check_shape("shape", self.shape)
        x = as_inexact(with_trailing(x, shape))
        options: dict[str, Any] = {"rank": len(shape), "center": self._center, "epsilon": self.epsilon}
        return normalize_trailing(x, params.get("scale"), params.get("bias"), self.activation, **options), state


class LayerNorm(_TrailingNorm):
    """Normalizes over the trailing axes `shape`, and never over the batch (Ba et al., 2016).

    It maps `(..., *shape)` to `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, of that shape, and a
    `Padded` step by step. One integer is the size of the last axis.

    Params: with `affine`, `scale` (ones) and `bias` (zeros), both of `shape`. No state.

    Examples:
        >>> model = lux.LayerNorm(2)
        >>> y, state = model(jnp.array([10.0, 30.0]), *lux.setup(0, model))
        >>> y.round(3).tolist()
        [-1.0, 1.0]
    """

    _center = True


class RMSNorm(_TrailingNorm):
    """Divides by the root mean square over the trailing axes `shape` (Zhang and Sennrich, 2019).

    It maps `(..., *shape)` to `activation(x / sqrt(mean(x**2) + epsilon) * scale)`, of that shape, and a `Padded`
    step by step. One integer is the size of the last axis.

    Params: with `affine`, `scale` (ones), of `shape`. No state.
    """

    _center = False
