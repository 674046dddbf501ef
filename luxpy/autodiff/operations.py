"""How each of JAX's plain operations passes on owners.

A rule takes the operation, its inputs' owners and the program's constants. It returns owners for all outputs, or a list
with one for each. An operation with no rule here is still followed, by way of its derivative: see `walk.py`.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff import indexing
from luxpy.autodiff.constants import Constants
from luxpy.autodiff.owners import (
    NOBODY,
    Owners,
    across,
    concatenated,
    is_mixed,
    join,
    leading,
    placed,
    reduced,
    reshaped,
    shape_of,
    spread,
    taken,
    unowned,
)

Rule: TypeAlias = Callable[[JaxprEqn, list[Owners], Constants], Owners | list[Owners]]
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


_rule("gather")(indexing.gather)
_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")(indexing.scatter)
_rule("dynamic_slice")(indexing.dynamic_slice)
_rule("dynamic_update_slice")(indexing.dynamic_update_slice)


@_rule("abs add add_any cbrt clamp div integer_pow max min neg nextafter pow rem rsqrt sqrt square sub")
@_rule("acos acosh asin asinh atan atan2 atanh cos cosh exp exp2 expm1 log log1p logistic sin sinh tan tanh")
@_rule("bessel_i0e bessel_i1e digamma erf erf_inv erfc igamma igammac lgamma polygamma regularized_incomplete_beta")
@_rule("and eq ge gt is_finite le lt ne not or xor ceil floor round sign stop_gradient")
@_rule("complex conj imag real convert_element_type copy name reduce_precision reshard sharding_constraint")
@_rule("luxpy_probe")  # what `lux.debug` puts around each layer
def _elementwise(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return join(*inputs)


@_rule("device_put optimization_barrier pvary")
def _each_unchanged(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> list[Owners]:
    return inputs


@_rule("mul")
def _product(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    result = join(*inputs)
    # Such a factor lets no number through. `solve` has one, to make the derivatives of a failed solve NaN.
    if is_mixed(result) and any(constants.is_zero_or_nan(factor) for factor in eqn.invars):
        return unowned(result.ndim)
    return result


@_rule("select_n")
def _select(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    result = join(*inputs)
    which = constants.value(eqn.invars[0]) if is_mixed(result) else None
    if which is None or which.dtype != bool or len(inputs) != 3:
        return result
    return np.where(which, inputs[2], inputs[1])


@_rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return placed(inputs[0], eqn.params["broadcast_dimensions"], len(eqn.params["shape"]))


@_rule("transpose")
def _transpose(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return inputs[0].transpose(eqn.params["permutation"])


@_rule("reshape squeeze")
def _reshape(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    owners, before = inputs[0], shape_of(eqn.invars[0])
    if eqn.primitive.name == "reshape" and (axes := eqn.params["dimensions"]):  # it transposes first
        owners, before = owners.transpose(axes), tuple(before[axis] for axis in axes)
    return reshaped(owners, before, shape_of(eqn.outvars[0]))


@_rule("rev")
def _reverse(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return np.flip(inputs[0], eqn.params["dimensions"])


@_rule("slice")
def _slice(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    owners, params = inputs[0], eqn.params
    steps = params["strides"] or [1] * owners.ndim
    for axis, bounds in enumerate(zip(params["start_indices"], params["limit_indices"], steps, strict=True)):
        owners = taken(owners, axis, slice(*bounds))
    return owners


@_rule("split")
def _split(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> list[Owners]:
    parts, start = [], 0
    for size in eqn.params["sizes"]:
        parts.append(taken(inputs[0], eqn.params["axis"], slice(start, start + size)))
        start += size
    return parts


@_rule("unstack")
def _unstack(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> list[Owners]:
    axis = eqn.params["axis"]
    return [taken(inputs[0], axis, slice(at, at + 1)).squeeze(axis) for at in range(len(eqn.outvars))]


@_rule("concatenate")
def _concatenate(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    axis = eqn.params["dimension"]
    return concatenated(inputs, [shape_of(var)[axis] for var in eqn.invars], axis)


@_rule("stack")
def _stack(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    axis = eqn.params["axis"]
    return concatenated([np.expand_dims(part, axis) for part in inputs], [1] * len(inputs), axis)


@_rule("tile")
def _tile(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    counts = [count if size > 1 else 1 for count, size in zip(eqn.params["reps"], inputs[0].shape, strict=True)]
    return np.tile(inputs[0], counts)


@_rule("pad")
def _pad(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    owners, filler = inputs
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    for axis, (low, high, gap) in enumerate(eqn.params["padding_config"]):
        if low == high == gap == 0:
            continue
        if not isinstance(after[axis], int):
            owners = join(across(owners, [axis]), filler)
            continue
        places = low + (gap + 1) * np.arange(before[axis])
        inside = (places >= 0) & (places < after[axis])  # negative padding cuts entries off
        rows = np.moveaxis(spread(owners, before, [axis]), axis, 0)
        padded = np.full((after[axis], *rows.shape[1:]), filler)
        padded[places[inside]] = rows[inside]
        owners = np.moveaxis(padded, 0, axis)
    return owners


@_rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin")
def _reduce(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return reduced(inputs[0], eqn.params["axes"])


@_rule("reduce")
def _reduce_by_function(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return reduced(join(*inputs), eqn.params["dimensions"])


@_rule("cumsum cumprod cummax cummin cumlogsumexp top_k")
def _along_axis(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return across(inputs[0], [eqn.params.get("axis", -1)])


@_rule("approx_top_k")
def _approximate_top(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return across(inputs[0], [eqn.params["reduction_dimension"]])


@_rule("sort")
def _sort(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return across(join(*inputs), [eqn.params["dimension"]])


@_rule("fft")
def _fft(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return across(inputs[0], range(-len(eqn.params["fft_lengths"]), 0))


@_rule("reduce_window reduce_window_sum reduce_window_max reduce_window_min")
@_rule("select_and_gather_add select_and_scatter_add")
def _pool(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    params = eqn.params
    settings = [params["window_dimensions"], params["window_strides"], params.get("base_dilation")]
    axes = _windowed_axes(params["padding"], *(setting for setting in settings if setting))
    return join(*(across(part, axes) if part.ndim else part for part in inputs))


def _windowed_axes(padding: Sequence[tuple[int, int]], *settings: Sequence[int]) -> list[int]:
    """Return the axes that have padding, or a window, stride or dilation other than 1."""
    return [axis for axis, pads in enumerate(padding) if any(pads) or any(setting[axis] != 1 for setting in settings)]


@_rule("conv_general_dilated")
def _convolve(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    params, after = eqn.params, shape_of(eqn.outvars[0])
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    image = inputs[0].transpose(image_axes)  # (batch, channels, *space)
    kernel = leading(inputs[1].transpose(kernel_axes), 1, image.ndim).swapaxes(0, 1)
    window = [shape_of(eqn.invars[1])[axis] for axis in kernel_axes[2:]]
    space = _windowed_axes(params["padding"], window, params["window_strides"], params["lhs_dilation"])
    image = across(image, [2 + axis for axis in space])
    if params["batch_group_count"] > 1:
        image = across(image, [0])
    if image.shape[1] > 1:  # each group of channels stays apart, which is how `vmap` batches a convolution
        groups = params["feature_group_count"]
        image = reduced(image.reshape(image.shape[0], groups, -1, *image.shape[2:]), [2])
        image = image.repeat(after[result_axes[1]] // groups, axis=1)
    return placed(join(image, kernel), result_axes, image.ndim)


@_rule("dot_general")
def _dot(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    ndim = len(shape_of(eqn.outvars[0]))
    sides = []
    for side, (owners, summed, batch) in enumerate(zip(inputs, *eqn.params["dimension_numbers"], strict=True)):
        if owners.size == 1 and owners.item() == NOBODY:
            continue
        free = [axis for axis in range(owners.ndim) if axis not in summed and axis not in batch]
        kept = len(batch) + len(free)
        owners = reduced(owners.transpose([*batch, *free, *summed]), range(kept, owners.ndim))
        start = ndim - len(free) if side else len(batch)
        sides.append(placed(owners, [*range(len(batch)), *range(start, start + len(free))], ndim))
    return join(*sides)


@_rule("cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd tridiagonal")
def _factorise(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> list[Owners]:
    batch = inputs[0].ndim - 2
    return [join(*(leading(part, batch, len(shape_of(var))) for part in inputs)) for var in eqn.outvars]


@_rule("lu_pivots_to_permutation")
def _permutation(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    return across(inputs[0], [-1])


@_rule("triangular_solve tridiagonal_solve")
def _solve(eqn: JaxprEqn, inputs: list[Owners], constants: Constants) -> Owners:
    *matrix, right_sides = inputs
    ndim = right_sides.ndim
    solved = across(right_sides, [-2 if eqn.params.get("left_side", True) else -1])  # each right side stays apart
    return join(solved, *(leading(part, ndim - 2, ndim) for part in matrix))
