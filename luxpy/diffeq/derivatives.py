"""Helpers for `grad` and `vmap` that are not specific to differential equations."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import nondifferentiable, unvmap_any
from jax.flatten_util import ravel_pytree

from luxpy.backend.precision import in_full_precision
from luxpy.core.errors import ArgumentError
from luxpy.core.trees import Tree, structure_of

# A function that returns `(values, aux)`: a pytree of real arrays, and other results that have no derivative.
WithAux: TypeAlias = Callable[[Tree], tuple[Tree, Tree]]


def constant(tree: Tree) -> Tree:
    """Apply `stop_gradient` to every floating array in a pytree."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_inexact_array(leaf) else leaf, tree)


def if_any(condition: jax.Array | bool, f: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Return `f()` if the condition is true, or else `otherwise`.

    Under `vmap`, all members get `f()` if the condition is true for any member. A plain `cond` with a batched
    condition would run `f` even if no member needed it.
    """
    if condition is False:
        return otherwise
    return jax.lax.cond(unvmap_any(condition), f, lambda: otherwise)


@jax.custom_batching.custom_vmap
def in_loop(condition: jax.Array) -> jax.Array:
    """Return the condition of a loop that runs while it is true for any member, as the loop's body sees it.

    Without `vmap` that is a constant, so the compiler removes whatever is there to protect the other members.
    """
    return jnp.ones_like(condition)


@in_loop.def_vmap
def _in_batched_loop(size: int, is_batched: list[bool], condition: jax.Array) -> tuple[jax.Array, bool]:
    return condition, is_batched[0]


def mask_of(tree: Tree, tangents: Tree) -> tuple[bool, ...]:
    """Tell for each leaf of a pytree whether it has a tangent. Equinox passes None for a leaf without a tangent."""
    return tuple(tangent is not None for tangent in structure_of(tree).flatten_up_to(tangents))


class Varied:
    """A pytree as a function of the leaves that are differentiated, which `mask` marks.

    Attributes:
        leaves: The pytree with None in place of each leaf that is not differentiated.
        point: The entries of `leaves` as one real vector.
    """

    def __init__(self, tree: Tree, mask: tuple[bool, ...]) -> None:
        self.leaves, self._fixed = eqx.partition(tree, structure_of(tree).unflatten(mask))
        self.point, self._unravel = ravel_pytree(as_real(self.leaves))

    @staticmethod
    def flatten(leaves: Tree) -> jax.Array:
        """Return `leaves`, or their tangents, as one real vector."""
        return ravel_pytree(as_real(leaves))[0]

    def at(self, point: jax.Array) -> Tree:
        """Return the whole pytree, with the differentiated leaves taken from the vector `point`."""
        return eqx.combine(from_real(self._unravel(point), self.leaves), self._fixed)


def apply_jacobian(jacobian: Tree, tangents: Tree, like: Tree) -> Tree:
    """Return the Jacobian-vector product, with the dtypes of `like`. The inputs are on each Jacobian's last axis."""
    direction = Varied.flatten(tangents)

    def multiply(matrix: jax.Array, output: jax.Array) -> jax.Array:
        return jnp.matmul(matrix, direction, precision="highest").astype(output.dtype)

    return jax.tree.map(multiply, jacobian, like)


def no_tangents(tree: Tree) -> Tree:
    """Return None for each leaf, which tells Equinox that the leaf's tangent is zero."""
    return jax.tree.map(lambda _: None, tree)


@eqx.filter_custom_jvp
def by_jacobian(inputs: Tree, *, f: WithAux, jacobian: Callable[..., Any]) -> tuple[Tree, Tree]:
    """Return `f(inputs)`, with derivatives in both modes although `f` supports only one mode.

    `jacobian` is `jax.jacfwd` or `jax.jacrev`, whichever works on `f`. The JVP is a product with the whole Jacobian,
    and JAX can transpose that product.
    """
    return f(inputs)


@by_jacobian.def_jvp
@in_full_precision
def _by_jacobian_jvp(primals: Tree, tangents: Tree, *, f: WithAux, jacobian: Callable[..., Any]) -> Tree:
    (inputs,) = primals
    (input_tangents,) = tangents
    # The Jacobian is computed through `by_jacobian` too, so that higher derivatives also work in both modes.
    value_and_jacobian = functools.partial(_value_and_jacobian, f, jacobian, mask_of(inputs, input_tangents))
    (values, matrices), aux = by_jacobian(inputs, f=value_and_jacobian, jacobian=jacobian)
    return (values, aux), (apply_jacobian(matrices, input_tangents, values), no_tangents(aux))


def _value_and_jacobian(f: WithAux, jacobian: Callable[..., Any], mask: tuple[bool, ...], inputs: Tree) -> Tree:
    varied = Varied(inputs, mask)

    def at(point: jax.Array) -> Tree:
        values, aux = f(varied.at(point))
        return values, (values, aux)

    matrices, (values, aux) = jacobian(at, has_aux=True)(varied.point)
    return (values, matrices), aux


@eqx.filter_custom_jvp
def differentiated_as(inputs: Tree, *, f: WithAux, substitute: Callable[[Tree], Tree]) -> tuple[Tree, Tree]:
    """Return `f(inputs)`, but with the derivatives of `substitute`, which computes the same values in another way."""
    # JAX can drop a custom rule, for example inside a scan. This then raises, instead of letting JAX differentiate f.
    return f(nondifferentiable(inputs, name='a gradient of `solve`, unless sensealg is "forward",'))


@differentiated_as.def_jvp
@in_full_precision
def _differentiated_as_jvp(primals: Tree, tangents: Tree, *, f: WithAux, substitute: Callable[[Tree], Tree]) -> Tree:
    values, aux = differentiated_as(*primals, f=f, substitute=substitute)
    _, value_tangents = eqx.filter_jvp(substitute, primals, tangents)
    return (values, aux), (value_tangents, no_tangents(aux))


@eqx.filter_custom_jvp
def spoil_derivatives(result: jax.Array, inputs: Tree, success: jax.Array) -> jax.Array:
    """Return `result`. If `success` is false, its derivatives with respect to all `inputs` are NaN."""
    return result


@spoil_derivatives.def_jvp
def _spoil_derivatives_jvp(primals: Tree, tangents: Tree) -> Tree:
    result, _, success = primals
    result_tangent, input_tangents, _ = tangents
    # The tangent gains c * sum(input tangents), where c is 0 after a success and NaN after a failure. In reverse mode
    # every input then gets c * sum(cotangent). That is NaN even if the loss masks the failed rows, as NaN * 0 is NaN.
    total = sum(leaf.sum() for leaf in jax.tree.leaves(as_real(input_tangents)))
    total = jnp.asarray(total, result.dtype)
    spoiled = jnp.broadcast_to(total * jnp.where(success, 0, jnp.nan), result.shape)
    if result_tangent is None:
        return result, spoiled
    return result, result_tangent + spoiled


@eqx.filter_custom_jvp
def is_differentiated(inputs: Tree) -> jax.Array:
    """Tell whether a derivative is taken with respect to any of `inputs`, even by a `grad` outside the `jit`."""
    return jnp.bool_(False)


@is_differentiated.def_jvp
def _is_differentiated_jvp(primals: Tree, tangents: Tree) -> Tree:
    return jnp.bool_(True), None


@jax.custom_jvp
def fixed_times(times: Tree) -> Tree:
    """Return `times`, and raise an error if they are differentiated."""
    return times


@fixed_times.defjvp
def _fixed_times_jvp(primals: Tree, tangents: Tree) -> NoReturn:
    raise ArgumentError(
        'solve expects `tspan` and `saveat` not to be differentiated with sensealg="backsolve", but they are. '
        'Pass sensealg="checkpoint" or "forward", or apply jax.lax.stop_gradient to the times.'
    )


def as_real(tree: Tree) -> Tree:
    """Write each complex array as its real and imaginary parts, on a new first axis."""
    return jax.tree.map(lambda leaf: jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf, tree)


def from_real(tree: Tree, like: Tree) -> Tree:
    """Undo `as_real(like)`."""
    return jax.tree.map(lambda leaf, old: jax.lax.complex(*leaf) if jnp.iscomplexobj(old) else leaf, tree, like)
