"""Tools for `grad` and `vmap` that are not special to differential equations."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import nondifferentiable, unvmap_any
from jax.flatten_util import ravel_pytree

from luxpy.core.errors import ArgumentError
from luxpy.core.trees import Tree, structure_of

# A function that gives a tree of real arrays, and other results that have no derivative.
WithAux: TypeAlias = Callable[[Tree], tuple[Tree, Tree]]


def constant(tree: Tree) -> Tree:
    """Stop the gradient of every floating array in a tree."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_inexact_array(leaf) else leaf, tree)


def if_any(condition: jax.Array | bool, f: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Return `f()` if the condition holds for any member of a vmap. A batched `cond` would always run f."""
    if condition is False:
        return otherwise
    return jax.lax.cond(unvmap_any(condition), f, lambda: otherwise)


def mask_of(tree: Tree, tangents: Tree) -> tuple[bool, ...]:
    """Tell for each leaf of a tree whether it has a tangent. Equinox gives None for one that has not."""
    return tuple(tangent is not None for tangent in structure_of(tree).flatten_up_to(tangents))


class Varied:
    """The leaves of a tree that a mask marks, as one real vector, `point`."""

    def __init__(self, tree: Tree, mask: tuple[bool, ...]) -> None:
        self.leaves, self._fixed = eqx.partition(tree, structure_of(tree).unflatten(mask))
        self.point, self._unravel = ravel_pytree(as_real(self.leaves))

    @staticmethod
    def flatten(leaves: Tree) -> jax.Array:
        """Return `leaves`, or their tangents, as one real vector."""
        return ravel_pytree(as_real(leaves))[0]

    def at(self, point: jax.Array) -> Tree:
        """Return the tree with the numbers of `point` in those leaves."""
        return eqx.combine(from_real(self._unravel(point), self.leaves), self._fixed)


def apply_jacobian(jacobian: Tree, tangents: Tree, like: Tree) -> Tree:
    """Multiply each array of a Jacobian, whose last axis counts the inputs, with the inputs' tangents."""
    direction = Varied.flatten(tangents)
    return jax.tree.map(lambda j, y: jnp.matmul(j, direction, precision="highest").astype(y.dtype), jacobian, like)


def no_tangents(tree: Tree) -> Tree:
    """Return what tells Equinox that a tree does not vary."""
    return jax.tree.map(lambda _: None, tree)


@eqx.filter_custom_jvp
def by_jacobian(inputs: Tree, *, f: WithAux, jacobian: Callable[..., Any]) -> tuple[Tree, Tree]:
    """Return `f(inputs)`, differentiable in both modes, although only `jacobian` (`jacfwd` or `jacrev`) works on f."""
    return f(inputs)


@by_jacobian.def_jvp
def _by_jacobian_jvp(primals: Tree, tangents: Tree, *, f: WithAux, jacobian: Callable[..., Any]) -> Tree:
    both = functools.partial(_value_and_jacobian, f, jacobian, mask_of(primals[0], tangents[0]))
    (values, matrices), aux = by_jacobian(primals[0], f=both, jacobian=jacobian)
    return (values, aux), (apply_jacobian(matrices, tangents[0], values), no_tangents(aux))


def _value_and_jacobian(f: WithAux, jacobian: Callable[..., Any], mask: tuple[bool, ...], inputs: Tree) -> Tree:
    varied = Varied(inputs, mask)

    def at(point: jax.Array) -> Tree:
        values, aux = f(varied.at(point))
        return values, (values, aux)

    matrices, (values, aux) = jacobian(at, has_aux=True)(varied.point)
    return (values, matrices), aux


@eqx.filter_custom_jvp
def differentiated_as(inputs: Tree, *, f: WithAux, substitute: Callable[[Tree], Tree]) -> tuple[Tree, Tree]:
    """Return `f(inputs)`, with the derivatives of `substitute`, which gives f's first result by another method."""
    # If JAX ever drops the rule below, this raises rather than let it differentiate f.
    return f(nondifferentiable(inputs, name='a gradient of `solve`, unless sensealg is "forward",'))


@differentiated_as.def_jvp
def _differentiated_as_jvp(primals: Tree, tangents: Tree, *, f: WithAux, substitute: Callable[[Tree], Tree]) -> Tree:
    values, aux = differentiated_as(*primals, f=f, substitute=substitute)
    return (values, aux), (eqx.filter_jvp(substitute, primals, tangents)[1], no_tangents(aux))


@eqx.filter_custom_jvp
def spoil_derivatives(result: jax.Array, inputs: Tree, success: jax.Array) -> jax.Array:
    """Return `result`. Without success its derivatives in all `inputs` are NaN, even if a loss masks what failed."""
    return result


@spoil_derivatives.def_jvp
def _spoil_derivatives_jvp(primals: Tree, tangents: Tree) -> Tree:
    result, _, success = primals
    total = jnp.asarray(sum(leaf.sum() for leaf in jax.tree.leaves(as_real(tangents[1]))), result.dtype)
    spoiled = jnp.broadcast_to(total * jnp.where(success, 0, jnp.nan), result.shape)
    return result, spoiled if tangents[0] is None else tangents[0] + spoiled


@eqx.filter_custom_jvp
def is_differentiated(inputs: Tree) -> jax.Array:
    """Tell whether a derivative is being taken with respect to any of `inputs`, also from outside compiled code."""
    return jnp.bool_(False)


@is_differentiated.def_jvp
def _is_differentiated_jvp(primals: Tree, tangents: Tree) -> Tree:
    return jnp.bool_(True), None


@jax.custom_jvp
def fixed_times(times: Tree) -> Tree:
    """Return `times`, and refuse to differentiate them."""
    return times


@fixed_times.defjvp
def _fixed_times_jvp(primals: Tree, tangents: Tree) -> NoReturn:
    raise ArgumentError(
        'solve expects `tspan` and `saveat` not to be differentiated under sensealg="backsolve", but they are. '
        'Use "checkpoint" or "forward", or hold them fixed with jax.lax.stop_gradient.'
    )


def as_real(tree: Tree) -> Tree:
    """Write each complex array as its real and imaginary parts, on a new first axis."""
    return jax.tree.map(lambda leaf: jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf, tree)


def from_real(tree: Tree, like: Tree) -> Tree:
    """Undo `as_real(like)`."""
    return jax.tree.map(lambda leaf, old: jax.lax.complex(*leaf) if jnp.iscomplexobj(old) else leaf, tree, like)
