"""The arithmetic of the recurrent cells.

A cell is a function from its params to its step, `step(x, carry) -> carry`, so that a scan prepares the weights once.
The step takes the features on `axis`, which is the last or the first.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from luxpy.activations import ActivationLike, tanh
from luxpy.core.dtypes import full_precision
from luxpy.kernels.fused import activate
from luxpy.kernels.native import library, operations
from luxpy.kernels.native.cell import WEIGHTS, CellKernel
from luxpy.kernels.public import bias_activation
from luxpy.kernels.scanning import scan_in_time

Carry: TypeAlias = tuple[jax.Array, ...]
Weights: TypeAlias = Mapping[str, jax.Array]
Step: TypeAlias = Callable[[jax.Array, Carry], Carry]
Gated: TypeAlias = Callable[[Weights, int], Step]


@jax.custom_jvp
def _product(matrix: jax.Array, transposed: jax.Array, x: jax.Array) -> jax.Array:
    """Return `matrix @ x`. The backward pass uses `transposed`, which is made once rather than at every step."""
    return matrix @ x


@_product.defjvp
def _product_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (_, transposed, x), (d_matrix, _, d_x) = primals, tangents
    with full_precision():  # JAX may trace this rule long after the call
        return _product(*primals), d_matrix @ x + jnp.einsum("ig,ib->gb", transposed, d_x)


def _affine(weights: Weights, sources: tuple[str, ...], axis: int) -> Callable[..., jax.Array]:
    """Return the map from x, h or both to the gates, as one product with `[x, h, 1]`."""
    rows = [weights[f"weight_{source}"] for source in sources]
    if has_bias := "bias_ih" in weights:
        rows.append(jnp.asarray(sum(weights[f"bias_{source}"] for source in sources))[None])
    matrix = jnp.concatenate(rows)
    multiply = functools.partial(_product, matrix.T, matrix) if axis == 0 else lambda joined: joined @ matrix

    def apply(*parts: jax.Array) -> jax.Array:
        ones = [jnp.ones_like(jax.lax.slice_in_dim(parts[-1], 0, 1, axis=axis))] * has_bias
        joined = jnp.concatenate([*parts, *ones], axis)
        return multiply(joined.astype(jnp.result_type(joined, matrix)))

    return apply


def _sigmoid(x: jax.Array) -> jax.Array:
    return 0.5 * activate(tanh, 0.5 * x) + 0.5  # quicker than an exponential and a division


def _lstm_values(z: jax.Array, c: jax.Array, axis: int) -> tuple[jax.Array, ...]:
    i, f, g, o = jnp.split(z, 4, axis)
    i, f, g, o = _sigmoid(i), _sigmoid(f), jnp.tanh(g), _sigmoid(o)
    c = f * c + i * g
    return i, f, g, o, c, jnp.tanh(c)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _lstm_gates(z: jax.Array, c: jax.Array, axis: int) -> Carry:
    *_, o, c, tanh_c = _lstm_values(z, c, axis)
    return o * tanh_c, c


@_lstm_gates.defjvp
def _lstm_gates_jvp(axis: int, primals: Any, tangents: Any) -> tuple[Carry, Carry]:
    """Each tangent gets one finished factor: a scan keeps those six, and its backward pass only multiplies."""
    (z, old_c), (d_z, d_old_c) = primals, tangents
    i, f, g, o, c, tanh_c = _lstm_values(z, old_c, axis)
    d_i, d_f, d_g, d_o = jnp.split(d_z, 4, axis)
    d_c = d_old_c * f + d_i * (g * i * (1 - i)) + d_f * (old_c * f * (1 - f)) + d_g * (i * (1 - g * g))
    return (o * tanh_c, c), (d_o * (tanh_c * o * (1 - o)) + d_c * (o * (1 - tanh_c * tanh_c)), d_c)


def lstm(weights: Weights, axis: int) -> Step:
    """Hochreiter and Schmidhuber (1997), with the forget gate of Gers et al. (2000)."""
    affine = _affine(weights, ("ih", "hh"), axis)
    return lambda x, carry: _lstm_gates(affine(x, carry[0]), carry[1], axis)


@jax.custom_jvp
def _blend(z: jax.Array, n: jax.Array, h: jax.Array) -> jax.Array:
    return (1 - z) * n + z * h  # the shorter `n + z * (h - n)` would round a small h away


@_blend.defjvp
def _blend_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The backward pass needs only `z` and `h - n`, where automatic differentiation would keep four arrays."""
    (z, n, h), (d_z, d_n, d_h) = primals, tangents
    return _blend(z, n, h), (d_n - z * d_n) + z * d_h + (h - n) * d_z


def gru(weights: Weights, axis: int) -> Step:
    """Cho et al. (2014), with the reset gate applied after the product, as in cuDNN."""
    from_x, from_h = (_affine(weights, (source,), axis) for source in ("ih", "hh"))

    def step(x: jax.Array, carry: Carry) -> Carry:
        (xr, xz, xn), (hr, hz, hn) = jnp.split(from_x(x), 3, axis), jnp.split(from_h(carry[0]), 3, axis)
        n = activate(tanh, xn + _sigmoid(xr + hr) * hn)
        return (_blend(_sigmoid(xz + hz), n, carry[0]),)

    return step


def rnn_step(activation: ActivationLike, x: jax.Array, carry: Carry, weights: Weights) -> Carry:
    """Elman (1990)."""
    return (bias_activation(activation, _affine(weights, ("ih", "hh"), -1)(x, carry[0]), None),)


@functools.partial(jax.jit, static_argnums=0)
def gated_step(cell: Gated, x: jax.Array, carry: Carry, weights: Weights) -> Carry:
    """Make one step, on `x (..., features)`."""
    with full_precision():
        return cell(weights, -1)(x, carry)


@functools.partial(jax.jit, static_argnames=("cell", "reverse", "return_sequence"))
def scan_cell(
    cell: Gated, x: jax.Array, mask: Any, carry: Carry, weights: Weights, *, reverse: bool, return_sequence: bool
) -> tuple[jax.Array, Carry]:
    """Return the last h, or every step's, and the last carry, for `x (batch, time, features)`."""
    given = {name: weights[name] for name in WEIGHTS if name in weights}
    if not (operations.can_be_native(x, *carry, *given.values()) and CellKernel.is_faster(*carry[0].shape)):
        y, carry = _scanned(cell, x, mask, carry, given, reverse=reverse, return_sequence=return_sequence)
        return y if return_sequence else carry[0], carry
    kernel = CellKernel(_SCANS[cell], len(carry), reverse, return_sequence, library.lanes())
    no_bias = jnp.zeros(given["weight_hh"].shape[1], x.dtype)
    inputs = [x, *carry, *(given.get(name, no_bias) for name in WEIGHTS), *([] if mask is None else [mask])]
    outputs = operations.call(kernel, *inputs)
    return outputs[0], tuple(outputs[-len(carry) :])


def _scanned(
    cell: Gated, x: jax.Array, mask: Any, carry: Carry, weights: Weights, *, reverse: bool, return_sequence: bool
) -> tuple[Any, Carry]:
    """Return every step's h or None, and the last carry, by a scan in JAX.

    Inside, the batch is the last axis if it is at least the hidden size. Each gate is then one block of memory, so a
    small cell vectorises too.
    """
    batch, hidden = carry[0].shape
    is_batch_last = isinstance(batch, int) and batch >= hidden  # the batch of an export is a symbol
    step = cell(weights, 0 if is_batch_last else -1)

    def turned(array: jax.Array) -> jax.Array:
        return array.mT if is_batch_last else array

    def masked_step(old: Carry, inputs: tuple[jax.Array, Any]) -> tuple[Carry, Any]:
        x, real = inputs
        new = tuple(part.astype(like.dtype) for part, like in zip(step(x, old), old, strict=True))
        if real is not None:
            new = tuple(jnp.where(turned(real[:, None]), *pair) for pair in zip(new, old, strict=True))
        return new, new[0] if return_sequence else None

    steps = turned(x.swapaxes(0, 1)), None if mask is None else mask.T
    with full_precision():
        carry, outputs = scan_in_time(masked_step, tuple(map(turned, carry)), steps, reverse=reverse)
    return turned(outputs).swapaxes(0, 1) if return_sequence else None, tuple(map(turned, carry))


_SCANS: dict[Gated, Callable[..., Any]] = {cell: functools.partial(_scanned, cell) for cell in (lstm, gru)}
