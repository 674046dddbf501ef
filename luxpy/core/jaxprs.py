"""Reading a traced program in the same way on every supported JAX."""

from typing import Any

from jax.extend.core import Jaxpr


def body_of(program: Any) -> Jaxpr:
    """Return a traced program's variables and equations.

    Older versions of JAX wrap them in a `ClosedJaxpr`, which adds the constants. Newer ones have a single class.
    """
    return program if isinstance(program, Jaxpr) else program.jaxpr
