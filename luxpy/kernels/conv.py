"""Convolution and its adjoint, each fused with its bias and activation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from luxpy.activations import ActivationLike
from luxpy.core.checks.windows import (
    Padding,
    Pairs,
    PerAxis,
    Sizes,
    check_padding,
    padding_pairs,
    per_axis,
    spans,
    with_space,
)
from luxpy.core.errors import ShapeError
from luxpy.kernels.fused import fuse
from luxpy.kernels.native import library, operations
from luxpy.kernels.native.conv import ConvKernel

# Inside a loop, such as `fit`'s, XLA's CPU back end runs a convolution fast only in the usual layouts, and JAX's own
# gradients come in others. So each tangent is written in the layouts whose transpose, the gradient, is in the usual.
_USUAL = "N*C", "*IO", "N*C"
_FOR_INPUT = "N*C", "*OI", "N*C"
_FOR_WEIGHT = "C*N", "I*O", "*NC"


def _in_layouts(layouts: tuple[str, ...], settings: Any, x: jax.Array, weight: jax.Array) -> jax.Array:
    """Correlate with the axes of input, weight and output in the given orders, and then put the output's back."""

    def moved(array: jax.Array, old: str, new: str) -> jax.Array:
        return array.transpose([old.index(axis) for axis in new])

    stride, padding, spread, dilation, groups, precision = settings
    usual, used = ([layout.replace("*", "DHW"[-len(stride) :]) for layout in three] for three in (_USUAL, layouts))
    if spread and layouts == _FOR_WEIGHT:  # or XLA would swap the gradient's operands, and with them its layouts
        zeros = [(*pair, step - 1) for pair, step in zip(padding, spread, strict=True)]
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *zeros, (0, 0, 0)])
        padding, spread = "VALID", None
    x, weight = map(moved, (x, weight), usual, used)
    with jax.default_matmul_precision(precision):  # a derivative is traced after the call's own setting has ended
        numbers = used[0], used[1], used[2]
        y = jax.lax.conv_general_dilated(x, weight, stride, padding, spread, dilation, numbers, groups)
    return moved(y, used[2], usual[2])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(settings: Any, x: jax.Array, weight: jax.Array) -> jax.Array:
    return _in_layouts(_USUAL, settings, x, weight)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(settings: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, weight), (dx, dweight) = primals, tangents
    terms = [
        _in_layouts(layouts, settings, *operands)
        for layouts, operands, tangent in ((_FOR_INPUT, (dx, weight), dx), (_FOR_WEIGHT, (x, dweight), dweight))
        if not isinstance(tangent, SymbolicZero)
    ]
    return _product(settings, x, weight), functools.reduce(jnp.add, terms)


def correlate(
    x: jax.Array,
    weight: jax.Array,
    *,
    stride: Sizes,
    padding: Pairs,
    dilation: Sizes,
    groups: int,
    wrap: bool = False,
    spread: Sizes | None = None,
) -> jax.Array:
    """Correlate `x` with `weight`. `wrap` pads periodically, and `spread` puts zeros between the input's entries."""
    dtype = jnp.result_type(x, weight)
    if wrap:
        x, padding = jnp.pad(x, ((0, 0), *padding, (0, 0)), "wrap"), ((0, 0),) * len(padding)
    settings = stride, padding, spread, dilation, groups, jax.default_matmul_precision.value
    x, weight = x.astype(dtype), weight.astype(dtype)
    has_kernel = groups == 1 and spread is None and operations.can_be_native(x, weight)
    if has_kernel and ConvKernel.is_faster(weight.shape[-1]):
        (y,) = operations.call(ConvKernel(_product, settings, stride, padding, dilation, library.lanes()), x, weight)
        return y
    return _product(settings, x, weight)


def correlate_back(x: jax.Array, weight: jax.Array, *, stride: Sizes, groups: int, **options: Any) -> jax.Array:
    """Correlate the input, spread out by the stride, with the mirrored kernel, its channels swapped in each group."""
    *kernel, outputs, inputs = weight.shape
    mirrored = jnp.flip(weight, range(len(kernel))).reshape(*kernel, outputs, groups, inputs // groups)
    swapped = mirrored.swapaxes(-3, -1).reshape(*kernel, inputs // groups, groups * outputs)
    return correlate(x, swapped, stride=(1,) * len(kernel), spread=stride, groups=groups, **options)


def conv_transpose(
    activation: ActivationLike,
    x: Any,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    output_padding: PerAxis,
) -> jax.Array:
    """Apply the adjoint of the correlation with `weight (*kernel, out / groups, in)`, a bias and an activation."""
    rank = weight.ndim - 2
    x = with_space(x, rank, weight.shape[-1])
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    space, span = x.shape[1:-1], spans(weight.shape[:-2], dilation)
    crop, extra = check_padding(padding, rank), per_axis("output_padding", output_padding, rank, least=0)
    if isinstance(crop, str):
        crop = padding_pairs(crop, tuple(n * step for n, step in zip(space, stride, strict=True)), span, stride)
        extra = tuple(max(step - reach, 0) for step, reach in zip(stride, span, strict=True))
    pairs = tuple(
        (reach - 1 - low, reach - 1 - high + more) for reach, (low, high), more in zip(span, crop, extra, strict=True)
    )
    sizes = tuple(
        (n - 1) * step + 2 + sum(pair) - reach for n, step, pair, reach in zip(space, stride, pairs, span, strict=True)
    )
    if min(sizes) < 1:
        raise ShapeError(
            f"expects an input that leaves an output after `padding` is cropped, but got shape {x.shape}, which "
            f"leaves {sizes}. Use less padding, or a larger input."
        )
    options = {"stride": stride, "padding": pairs, "dilation": dilation, "groups": groups}
    return fuse(activation, correlate_back, (x, weight), bias, **options)
