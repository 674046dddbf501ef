"""Helpers of `check_layer` and `check_bijector`. A *rule* is a named test that raises an error when it fails."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import numbers_of, structure_of
from luxpy.core.checks.settings import check_choice
from luxpy.core.display import label
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree, named_leaves


def rules_without(skip: Collection[str], rules: Mapping[str, Callable[..., None]]) -> dict[str, Callable[..., None]]:
    """Return the rules that are not skipped."""
    names = [skip] if isinstance(skip, str) else skip
    skipped = {check_choice("skip", name, rules) for name in names}
    return {name: rule for name, rule in rules.items() if name not in skipped}


@contextlib.contextmanager
def blame(layer: Layer, rule: str) -> Iterator[None]:
    """Turn any error in the block into an `AssertionError` that names the layer and the rule."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{label(layer)} breaks the `{rule}` rule: {error}") from error


def require(condition: bool, complaint: str) -> None:
    """Raise `AssertionError` unless the condition holds."""
    if not condition:
        raise AssertionError(complaint)


def is_inexact(leaf: Any) -> bool:
    """Tell whether a leaf has a floating-point or complex dtype, so that it can be differentiated."""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def same_layout(got: Tree, want: Tree, what: str) -> None:
    """Require two pytrees to have the same structure, shapes and dtypes. `what` names `got` in the message."""
    got_structure, want_structure = structure_of(got), structure_of(want)
    require(got_structure == want_structure, f"{what} has the structure {got_structure}, not {want_structure}")
    for (name, a), b in zip(named_leaves(got).items(), jax.tree.leaves(want), strict=True):
        found, expected = _dtype_and_shape(a), _dtype_and_shape(b)
        require(found == expected, f"{what} has {found} at `{name}`, not {expected}")


def _dtype_and_shape(leaf: Any) -> str:
    return f"{jnp.result_type(leaf)}{list(np.shape(leaf))}"


def close(got: Tree, want: Tree, what: str, tolerance: float = 1e-9) -> None:
    """Require two pytrees to have the same layout and no NaN, and to agree within a relative and absolute tolerance."""
    same_layout(got, want, what)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(
            numbers_of(a), numbers_of(b), rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=what
        )
