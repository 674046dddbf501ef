"""Convolution and its adjoint."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from luxpy.core.checks.windows import (
    Pairs,
    Sizes,
)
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
