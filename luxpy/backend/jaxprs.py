"""Reading a traced program in the same way on every supported JAX."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from luxpy.backend.leaves import Tree


def body_of(program: Any) -> Jaxpr:
    """Return a traced program's variables and equations.

    Older versions of JAX wrap them in a `ClosedJaxpr`, which adds the constants. Newer ones have a single class.
    """
    return program if isinstance(program, Jaxpr) else program.jaxpr


def all_equations(program: Any) -> Iterator[JaxprEqn]:
    """Yield the equations of a program and of the programs nested in it. Each nested program counts once."""
    waiting, met = [body_of(program)], set()
    while waiting:
        jaxpr = waiting.pop()
        if jaxpr not in met:
            met.add(jaxpr)
            for eqn in jaxpr.eqns:
                yield eqn
                waiting.extend(jaxprs_in_params(eqn.params))


def has_loop(program: Any, kinds: Collection[str] = ("scan", "while")) -> bool:
    """Tell whether a program holds a `scan` or a `while_loop`, at any depth."""
    return any(eqn.primitive.name in kinds for eqn in all_equations(program))


def reads_input(f: Callable[[Tree], Tree], tree: Tree) -> bool:
    """Tell whether the result of `f` depends on the numbers in its argument."""
    jaxpr = body_of(jax.make_jaxpr(f)(tree))
    needed = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return not needed.isdisjoint(map(id, jaxpr.invars))
