"""Convolution and its transpose, over 1 to 3 spatial axes."""

import math
from collections.abc import Collection
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
from jax.typing import DTypeLike

from luxpy.activations import ActivationLike, resolve
from luxpy.core.checks.settings import check_flag, check_groups, check_size
from luxpy.core.checks.windows import (
    PADDINGS,
    Padding,
    PerAxis,
    check_extent,
    check_padding,
    conv_options,
    padding_pairs,
    per_axis,
    shortest,
    spans,
    with_space,
)
from luxpy.core.errors import ArgumentError, ShapeError
from luxpy.core.layer import Initializer, Layer
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.kernels.conv import correlate, correlate_back
from luxpy.kernels.fused import fuse
from luxpy.layers.weights import check_initializer, draw, kaiming_uniform, uniform


class _Convolution(Layer):
    """The settings that Conv and ConvTranspose share."""

    in_features: int = checked(check_size)
    out_features: int = checked(check_size)
    kernel: tuple[int, ...] = checked(check_extent)
    activation: ActivationLike = checked(resolve, default=None)
    _: KW_ONLY
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    use_bias: bool = checked(check_flag, default=True)
    init_weight: Initializer | None = checked(check_initializer, default=None)
    init_bias: Initializer | None = checked(check_initializer, default=None)

    _lux_paddings: ClassVar[Collection[str]]

    def __post_init__(self) -> None:
        super().__post_init__()
        rank = len(self.kernel)
        self.stride = shortest(per_axis("stride", self.stride, rank))
        self.padding = shortest(check_padding(self.padding, rank, self._lux_paddings))
        self.dilation = shortest(per_axis("dilation", self.dilation, rank))
        self.groups = check_groups(self.groups, in_features=self.in_features, out_features=self.out_features)

    def _draw(
        self, key: jax.Array, dtype: DTypeLike, shape: tuple[int, ...], weight: Initializer, bias: Initializer
    ) -> Tree:
        return draw(
            key,
            dtype,
            weight=(self.init_weight or weight, shape),
            bias=(self.init_bias or bias, (self.out_features,)) if self.use_bias else None,
        )


class Conv(_Convolution):
    """The convolutional layer `activation(correlation(x, weight) + bias)`. The kernel is not flipped.

    It maps `(batch, *space, in_features)` to `(batch, *new_space, out_features)`. An axis of length n becomes
    `(n + low + high - dilation * (kernel - 1) - 1) // stride + 1` long.

    Args:
        kernel: The kernel's length on each of 1 to 3 spatial axes, such as `(3, 3)`.
        stride: The step between windows: one integer, or one an axis.
        padding: The zeros to add at both ends: one integer, or for each axis an integer or `(low, high)`. `"valid"`
            is none. `"same"` gives `ceil(n / stride)` outputs, with an odd zero at the high end. `"circular"` gives
            as many, from a periodic input, with window i centred on `i * stride`.
        dilation: The step between a window's entries: one integer, or one an axis.
        groups: Cuts the input's and the output's channels into this many runs, each convolved alone.

    Params: `weight (*kernel, in_features / groups, out_features)`, uniform within `gain * sqrt(3 / fan_in)` for the
    activation's gain, and `bias (out_features,)`, uniform within `1 / sqrt(fan_in)`, where `fan_in` counts the inputs
    of one output. No state.

    Examples:
        >>> model = lux.Conv(3, 8, (3, 3), lux.relu, stride=2, padding="same")
        >>> y, state = model(jnp.ones((5, 28, 28, 3)), *lux.setup(0, model))
        >>> y.shape
        (5, 14, 14, 8)
    """

    _lux_paddings = PADDINGS

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        shape = (*self.kernel, self.in_features // self.groups, self.out_features)
        fan_in = math.prod(shape[:-1])
        return self._draw(key, dtype, shape, kaiming_uniform(self.activation, fan_in), uniform(1 / math.sqrt(fan_in)))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_space(x, len(self.kernel), self.in_features)
        options = conv_options(x, self.kernel, self.stride, self.padding, self.dilation)
        operands = x, params["weight"]
        return fuse(self.activation, correlate, operands, params.get("bias"), groups=self.groups, **options), state


class ConvTranspose(_Convolution):
    """The adjoint of `Conv(out_features, in_features, kernel, ...)`, then a bias and an activation.

    It maps `(batch, *space, in_features)` to `(batch, *new_space, out_features)`. An axis of length n becomes
    `(n - 1) * stride + dilation * (kernel - 1) + 1 - low - high + output_padding` long.

    Args:
        padding: That Conv's padding, which is cropped from the output here. `"same"` gives `n * stride` outputs.
            There is no `"circular"`.
        output_padding: With a stride, that Conv maps several lengths to n. This picks one, by how much longer it is
            than the shortest. It is below the stride or the dilation.

    Params: `weight (*kernel, out_features / groups, in_features)`, which is that Conv's, uniform as in Glorot and
    Bengio (2010), and `bias (out_features,)`, zeros. No state.

    Examples:
        >>> model = lux.ConvTranspose(8, 3, (3, 3), stride=2, padding="same")
        >>> y, state = model(jnp.ones((5, 14, 14, 8)), *lux.setup(0, model))
        >>> y.shape
        (5, 28, 28, 3)
    """

    _: KW_ONLY
    output_padding: PerAxis = 0

    _lux_paddings = "same", "valid"

    def __post_init__(self) -> None:
        super().__post_init__()
        rank = len(self.kernel)
        extra = per_axis("output_padding", self.output_padding, rank, least=0)
        self.output_padding = shortest(extra)
        if any(extra) and self.padding == "same":
            raise ArgumentError(
                f'expects no `output_padding` with padding="same", which fixes the output\'s size, but got '
                f"{self.output_padding}. Leave it out, or give the padding in numbers."
            )
        limits = map(max, per_axis("stride", self.stride, rank), per_axis("dilation", self.dilation, rank))
        if any(more >= limit for more, limit in zip(extra, limits, strict=True)):
            raise ArgumentError(
                f"expects `output_padding` below the stride or the dilation, but got {self.output_padding} with stride "
                f"{self.stride} and dilation {self.dilation}. For a larger output, crop less with `padding`."
            )

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        shape = (*self.kernel, self.out_features // self.groups, self.in_features)
        fans = math.prod(self.kernel) * sum(shape[-2:])
        return self._draw(key, dtype, shape, uniform(math.sqrt(6 / fans)), jax.nn.initializers.zeros)

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x = with_space(x, len(self.kernel), self.in_features)
        operands, options = (x, params["weight"]), self._options(x.shape)
        return fuse(self.activation, correlate_back, operands, params.get("bias"), groups=self.groups, **options), state

    def lux_weight_by_output(self, name: str, weight: jax.Array) -> jax.Array:
        if name != "weight":
            return weight
        by_group = weight.reshape(-1, self.out_features // self.groups, self.groups, self.in_features // self.groups)
        return by_group.transpose(0, 3, 2, 1).reshape(-1, self.out_features)

    def _options(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """Return the geometry of the correlation that is the adjoint, for an input of this shape."""
        rank, space = len(self.kernel), shape[1:-1]
        stride, dilation = per_axis("stride", self.stride, rank), per_axis("dilation", self.dilation, rank)
        span = spans(self.kernel, dilation)
        crop, extra = check_padding(self.padding, rank), per_axis("output_padding", self.output_padding, rank, least=0)
        if isinstance(crop, str):
            crop = padding_pairs(crop, tuple(n * step for n, step in zip(space, stride, strict=True)), span, stride)
            extra = tuple(max(step - reach, 0) for step, reach in zip(stride, span, strict=True))

        pairs, sizes = [], []
        for n, step, reach, (low, high), more in zip(space, stride, span, crop, extra, strict=True):
            pairs.append((reach - 1 - low, reach - 1 - high + more))
            sizes.append((n - 1) * step + reach - low - high + more)
        if min(sizes) < 1:
            raise ShapeError(
                f"expects an input that leaves an output after `padding` is cropped, but got shape {shape}, which "
                f"leaves {tuple(sizes)}. Use less padding, or a larger input."
            )
        return {"stride": stride, "padding": tuple(pairs), "dilation": dilation}
