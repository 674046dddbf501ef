"""Convolution, computed as a cross-correlation, and its adjoint, the transposed convolution."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from luxpy.backend.precision import precision_for_convolution
from luxpy.core.checks.windows import Pairs, Sizes
from luxpy.kernels.native import library, operations
from luxpy.kernels.native.conv import ConvKernel

# A layout is the order of the axes of the input, the weight and the output. N is the batch, C the channels, I and O are
# the weight's input and output channels, and * stands for the spatial axes.
#
# Inside a loop, such as that of `fit`, XLA's CPU back end runs a convolution fast only in the usual layout. JAX's own
# gradients use other layouts. So each term of the tangent is computed in a layout that is chosen to make its transpose,
# which is the gradient, a convolution in the usual layout.
_USUAL = "N*C", "*IO", "N*C"
_FOR_INPUT = "N*C", "*OI", "N*C"
_FOR_WEIGHT = "C*N", "I*O", "*NC"


def _in_layouts(layouts: tuple[str, ...], settings: Any, x: jax.Array, weight: jax.Array) -> jax.Array:
    """Compute the cross-correlation in the given layouts. The arguments and the result are in the usual layouts."""

    def reordered(array: jax.Array, old: str, new: str) -> jax.Array:
        return array.transpose([old.index(axis) for axis in new])

    stride, padding, spread, dilation, groups, precision = settings
    spatial_axes = "DHW"[-len(stride) :]
    usual_x, usual_weight, usual_y = (layout.replace("*", spatial_axes) for layout in _USUAL)
    x_layout, weight_layout, y_layout = (layout.replace("*", spatial_axes) for layout in layouts)
    if spread and layouts == _FOR_WEIGHT:
        # Insert the zeros explicitly. Otherwise XLA would swap the gradient's operands, and so change its layouts.
        zeros = [(*pair, step - 1) for pair, step in zip(padding, spread, strict=True)]
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *zeros, (0, 0, 0)])
        padding, spread = "VALID", None
    x = reordered(x, usual_x, x_layout)
    weight = reordered(weight, usual_weight, weight_layout)
    # JAX may trace a derivative after the caller's precision context has ended, so the precision is set again.
    with jax.default_matmul_precision(precision):
        dimension_numbers = x_layout, weight_layout, y_layout
        y = jax.lax.conv_general_dilated(x, weight, stride, padding, spread, dilation, dimension_numbers, groups)
    return reordered(y, y_layout, usual_y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(settings: Any, x: jax.Array, weight: jax.Array) -> jax.Array:
    """Compute the cross-correlation in JAX, with a derivative rule that chooses the layouts."""
    return _in_layouts(_USUAL, settings, x, weight)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(settings: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, weight), (dx, dweight) = primals, tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(_in_layouts(_FOR_INPUT, settings, dx, weight))
    if not isinstance(dweight, SymbolicZero):
        terms.append(_in_layouts(_FOR_WEIGHT, settings, x, dweight))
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
    """Cross-correlate `x (batch, *space, in)` with `weight (*kernel, in / groups, out)`.

    With `wrap`, the padding is periodic. `spread` dilates the input: a value s inserts s - 1 zeros between its entries.
    """
    dtype = jnp.result_type(x, weight)
    if wrap:
        x = jnp.pad(x, ((0, 0), *padding, (0, 0)), "wrap")
        padding = ((0, 0),) * len(padding)
    settings = stride, padding, spread, dilation, groups, precision_for_convolution()
    x, weight = x.astype(dtype), weight.astype(dtype)
    has_kernel = groups == 1 and spread is None and operations.can_be_native(x, weight)
    if has_kernel and ConvKernel.is_faster(weight.shape[-1]):
        kernel = ConvKernel(_product, settings, stride, padding, dilation, library.lanes())
        (y,) = operations.call(kernel, x, weight)
        return y
    return _product(settings, x, weight)


def correlate_back(x: jax.Array, weight: jax.Array, *, stride: Sizes, groups: int, **options: Any) -> jax.Array:
    """Compute the transposed convolution, which is the adjoint of `correlate`.

    It is a cross-correlation of the input, dilated by the stride, with the mirrored kernel. Within each group, the
    kernel's input and output channels are swapped.
    """
    *kernel, outputs, inputs = weight.shape
    grouped = weight.reshape(*kernel, outputs, groups, inputs // groups)
    swapped = grouped.swapaxes(-3, -1).reshape(*kernel, inputs // groups, groups * outputs)
    # XLA uses cuDNN's backward-input convolution only if the flip is the last operation on the kernel.
    mirrored = jnp.flip(swapped, range(len(kernel)))
    return correlate(x, mirrored, stride=(1,) * len(kernel), spread=stride, groups=groups, **options)
