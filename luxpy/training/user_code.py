"""Finding out whether a callback has changed a value that the user's objective, model or optimizer reads.

Only a new trace can tell. Tracing is slow, so it is limited to the parts of a step that hold code of the user's.
"""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.backend.fingerprint import WITH_CUSTOM_RULES
from luxpy.backend.jaxprs import all_equations
from luxpy.backend.programs import Program, is_same, snapshot
from luxpy.core.constancy import can_change
from luxpy.core.trees import Tree
from luxpy.training import optimizers

_OWN_FOLDER = pathlib.Path(__file__).parents[1].as_posix()


class Watch:
    """Remembers the trace of a user's function `f(params, *rest)`, which is differentiated with respect to `params`."""

    def __init__(self, f: Callable[..., Tree], *arguments: Tree) -> None:
        self._f = f
        self._arguments = arguments
        self._program = snapshot(f, *arguments)
        # A trace leaves out custom derivative rules. If the user may have written one, the gradient is traced instead.
        if _has_foreign_rule(self._program):
            self._f = functools.partial(_with_gradient, f)
            self._program = snapshot(self._f, *arguments)

    def has_changed(self) -> bool:
        """Trace the function again, and tell whether it may now compute something else."""
        return not is_same(self._program, snapshot(self._f, *self._arguments))


def watches_on(optimizer: Any, params: Tree, opt_state: Tree) -> list[Watch]:
    """Return a watch on an optimizer if it needs one, as it does with a user's schedule."""
    return [Watch(functools.partial(_some_update, optimizer), params, opt_state)] if can_change(optimizer) else []


def _some_update(optimizer: Any, params: Tree, opt_state: Tree) -> Tree:
    """Make an update for a simple loss in place of the objective, so that a trace holds only the optimizer's code."""

    def loss_of(params: Tree) -> jax.Array:
        return jnp.asarray(sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(params)))

    loss = loss_of(params)
    return loss, optimizers.update(optimizer, opt_state, params, params, loss, loss_of)


def _has_foreign_rule(program: Program) -> bool:
    """Tell whether a program has a custom derivative rule that is not one of luxpy's."""
    for eqn in all_equations(program.code.jaxpr):
        if eqn.primitive.name in WITH_CUSTOM_RULES:
            rule = eqn.params.get("jvp_jaxpr_fun") or eqn.params.get("bwd")
            place = getattr(getattr(rule, "debug_info", None), "func_src_info", None)  # "name at file:line"
            if f" at {_OWN_FOLDER}/" not in (place or "").replace("\\", "/"):
                return True
    return False


def _with_gradient(f: Callable[..., Tree], params: Tree, *rest: Tree) -> Tree:
    """Return the result of `f`, and the gradient of its first leaf."""

    def first_and_all(params: Tree) -> tuple[Any, Tree]:
        result = f(params, *rest)
        return jax.tree.leaves(result)[0], result

    return jax.grad(first_and_all, has_aux=True)(params)
