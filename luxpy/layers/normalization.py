"""Layers that normalize their input by its own statistics, and then apply a learnable scale and bias."""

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
from luxpy.core.dtypes import at_least_float32
from luxpy.core.errors import ShapeError
from luxpy.core.layer import Layer
from luxpy.core.modes import Mode
from luxpy.core.padded import Padded, refuse_masked_steps, stepwise
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.kernels.normalization import normalize_channels, normalize_groups, normalize_trailing


def _affine(shape: int | tuple[int, ...], dtype: DTypeLike, *, scale: bool, bias: bool) -> Tree:
    """Return the initial params of a normalization layer."""
    params = {}
    if scale:
        params["scale"] = jnp.ones(shape, dtype)
    if bias:
        params["bias"] = jnp.zeros(shape, dtype)
    return params


class _ChannelNorm(Layer):
    """The base of `BatchNorm` and `InstanceNorm`, which compute separate statistics for each channel."""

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
        mean = jnp.zeros(self.features, at_least_float32(dtype))
        variance = jnp.ones(self.features, at_least_float32(dtype))
        return {"running_mean": mean, "running_var": variance, "mode": Mode()}

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        return self._lux_normalize(x, params, state)

    def _lux_normalize(self, x: Any, params: Tree, state: Tree, mask: jax.Array | None = None) -> tuple[Any, Tree]:
        training = self.track_stats and state["mode"].training
        least_rank = 3 if self._per_sample else 1
        x = with_channels(with_features(x, self.features, "channels"), least_rank)
        running = state.get("running_mean"), state.get("running_var")
        if training or not self.track_stats:
            if mask is None and not self._per_sample:
                refuse_masked_steps(x)
            check_channel_statistics(x, running, per_sample=self._per_sample, momentum=self.momentum)
            if mask is not None:
                x = with_real_steps(x, mask)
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
        if training:
            state = {**state, "running_mean": mean, "running_var": variance}
        return y, state


class BatchNorm(_ChannelNorm):
    """Normalizes each channel over the batch and all spatial axes (Ioffe and Szegedy, 2015).

    The output is `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`. Train mode uses the statistics of the
    batch, so it needs more than one value per channel. Test mode uses the running statistics, and accepts any number of
    leading axes.

    - Input: an array `(batch, ..., features)` or a `Padded`. Masked steps do not count in the statistics.
    - Output: the same shape as the input.
    - Params: with `affine`, `scale (features,)` and `bias (features,)`, which start at 1 and 0.
    - State: with `track_stats`, `running_mean (features,)` and `running_var (features,)`, which start at 0 and 1, and
      `mode`. `running_var` follows the unbiased variance of the batches.

    The running statistics get no gradient. They are float32 even in a model of half precision.

    Args:
        features: The number of channels, which is the size of the input's last axis.
        activation: A function such as `lux.tanh`, or its name. `None` applies no activation.
        affine: Whether the layer has `scale` and `bias`.
        track_stats: Whether the layer keeps running statistics. If not, test mode also uses the statistics of the
            batch.
        epsilon: A small number that is added to the variance, to avoid a division by zero.
        momentum: The weight of the new batch in `running = (1 - momentum) * running + momentum * batch`, as in PyTorch.
            Flax's momentum is one minus this number.

    Examples:
        >>> model = lux.BatchNorm(1, momentum=0.5)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.array([[1.0], [3.0]]), params, state)
        >>> state["running_mean"].tolist(), state["running_var"].tolist()
        ([1.0], [1.5])
    """

    _per_sample = False

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        # The statistics need the mask. Everything else treats each time step alone, as `stepwise` requires.
        mask = x.mask if isinstance(x, Padded) else None
        return stepwise(self._lux_normalize)(x, params, state, mask)


class InstanceNorm(_ChannelNorm):
    """Normalizes each channel of each sample over the spatial axes (Ulyanov et al., 2016).

    The output is `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`. Unlike in `BatchNorm`, `affine` and
    `track_stats` are off by default.

    - Input: an array `(batch, *space, features)`, with at least one spatial axis.
    - Output: an array with the shape of the input.
    - Params: with `affine`, `scale (features,)` and `bias (features,)`, which start at 1 and 0.
    - State: with `track_stats`, `running_mean (features,)`, `running_var (features,)` and `mode`, as in `BatchNorm`.

    Args:
        features: The number of channels, which is the size of the input's last axis.
        activation: A function such as `lux.tanh`, or its name. `None` applies no activation.
        affine: Whether the layer has `scale` and `bias`.
        track_stats: Whether the layer keeps running statistics, which test mode then uses. They follow the samples'
            statistics, averaged over the batch.
        epsilon: A small number that is added to the variance, to avoid a division by zero.
        momentum: The weight of the new batch in `running = (1 - momentum) * running + momentum * batch`.

    Examples:
        >>> model = lux.InstanceNorm(1)
        >>> x = jnp.array([[1.0, 3.0], [10.0, 50.0]]).reshape(2, 2, 1)
        >>> y, state = model(x, *lux.setup(0, model))
        >>> [round(value, 3) for value in y.ravel().tolist()]
        [-1.0, 1.0, -1.0, 1.0]
    """

    _: KW_ONLY
    affine: bool = False
    track_stats: bool = False

    _per_sample = True


class GroupNorm(Layer):
    """Normalizes each sample over the spatial axes and over groups of adjacent channels (Wu and He, 2018).

    The output is `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, with one mean and one variance per
    sample and group.

    - Input: an array `(batch, ..., features)`.
    - Output: an array with the shape of the input.
    - Params: with `affine`, `scale (features,)` and `bias (features,)`, which start at 1 and 0.
    - State: none.

    Args:
        features: The number of channels, which is the size of the input's last axis.
        groups: The number of groups. It must divide `features`.
        activation: A function such as `lux.tanh`, or its name. `None` applies no activation.
        affine: Whether the layer has `scale` and `bias`.
        epsilon: A small number that is added to the variance, to avoid a division by zero.

    Examples:
        >>> model = lux.GroupNorm(4, groups=2)
        >>> y, state = model(jnp.array([[1.0, 3.0, 50.0, 10.0]]), *lux.setup(0, model))
        >>> [round(value, 3) for value in y.ravel().tolist()]
        [-1.0, 1.0, 1.0, -1.0]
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
    """The base of `LayerNorm` and `RMSNorm`, which normalize over the trailing axes."""

    shape: int | tuple[int, ...]
    activation: ActivationLike = checked(resolve, default=None)
    _: KW_ONLY
    affine: bool = checked(check_flag, default=True)
    epsilon: float = checked(check_epsilon, default=1e-05)

    _center: ClassVar[bool]  # whether the layer subtracts the mean and has a bias

    def __post_init__(self) -> None:
        super().__post_init__()
        self.shape = check_normalized_shape(self.shape, center=self._center)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return _affine(self.shape, dtype, scale=self.affine, bias=self.affine and self._center)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        if isinstance(x, Padded):
            step_shape = x.values.shape[2:]
            if 0 < len(step_shape) < len(check_shape("shape", self.shape)):
                raise ShapeError(
                    f"expects a `shape` within one step of the padded values {x.values.shape}, but got {self.shape}, "
                    f"which would count the padding in the statistics. Use {step_shape} as the `shape`."
                )
        return self._lux_normalize(x, params, state)

    @stepwise
    def _lux_normalize(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        shape = check_shape("shape", self.shape)
        x = as_inexact(with_trailing(x, shape))
        options: dict[str, Any] = {"rank": len(shape), "center": self._center, "epsilon": self.epsilon}
        return normalize_trailing(x, params.get("scale"), params.get("bias"), self.activation, **options), state


class LayerNorm(_TrailingNorm):
    """Normalizes each sample over its trailing axes (Ba et al., 2016).

    The output is `activation((x - mean) / sqrt(var + epsilon) * scale + bias)`. The mean and the variance are computed
    over the axes that `shape` describes, separately for each index of the leading axes.

    - Input: an array `(..., *shape)`. A `Padded` is mapped at each time step.
    - Output: an array with the shape of the input.
    - Params: with `affine`, `scale` and `bias`, both of shape `shape`, which start at 1 and 0.
    - State: none.

    Args:
        shape: The sizes of the trailing axes to normalize over. One integer is the size of the last axis.
        activation: A function such as `lux.tanh`, or its name. `None` applies no activation.
        affine: Whether the layer has `scale` and `bias`.
        epsilon: A small number that is added to the variance, to avoid a division by zero.

    Examples:
        >>> model = lux.LayerNorm(2)
        >>> y, state = model(jnp.array([10.0, 30.0]), *lux.setup(0, model))
        >>> [round(value, 3) for value in y.tolist()]
        [-1.0, 1.0]
    """

    _center = True


class RMSNorm(_TrailingNorm):
    """Divides the input by its root mean square over the trailing axes (Zhang and Sennrich, 2019).

    The output is `activation(x / sqrt(mean(x**2) + epsilon) * scale)`.

    - Input: an array `(..., *shape)`. A `Padded` is mapped at each time step.
    - Output: an array with the shape of the input.
    - Params: with `affine`, `scale` of shape `shape`, which starts at 1.
    - State: none.

    Args:
        shape: The sizes of the trailing axes to normalize over. One integer is the size of the last axis.
        activation: A function such as `lux.tanh`, or its name. `None` applies no activation.
        affine: Whether the layer has `scale`.
        epsilon: A small number that is added to the mean square, to avoid a division by zero.

    Examples:
        >>> model = lux.RMSNorm(2)
        >>> y, state = model(jnp.array([1.0, 7.0]), *lux.setup(0, model))
        >>> [round(value, 3) for value in y.tolist()]  # the root mean square is 5
        [0.2, 1.4]
    """

    _center = False
