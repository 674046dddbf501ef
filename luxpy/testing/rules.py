"""What the two checks share: picking their rules, comparing trees and reporting a fault."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import numbers_of
from luxpy.core.checks.settings import check_choice
from luxpy.core.display import label
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree, named_leaves


def rules_without(skip: Collection[str], rules: Mapping[str, Callable[..., None]]) -> dict[str, Callable[..., None]]:
    """Return the rules that are not skipped."""
    skipped = {check_choice("skip", name, rules) for name in ([skip] if isinstance(skip, str) else skip)}
    return {name: rule for name, rule in rules.items() if name not in skipped}


@contextlib.contextmanager
def blame(layer: Layer, rule: str) -> Iterator[None]:
    """Turn any error inside into one that names the layer and the rule."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{label(layer)} breaks the `{rule}` rule: {error}") from error


def require(condition: bool, complaint: str) -> None:
    """Raise `AssertionError` unless the condition holds."""
    if not condition:
        raise AssertionError(complaint)


def is_inexact(leaf: Any) -> bool:
    """Tell whether a leaf has derivatives."""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def same_layout(got: Tree, want: Tree, what: str) -> None:
    """Require one structure, and the same shapes and dtypes."""
    structures = jax.tree.structure(got), jax.tree.structure(want)
    require(len(set(structures)) == 1, f"{what} has the structure {structures[0]}, not {structures[1]}")
    for (name, a), b in zip(named_leaves(got).items(), jax.tree.leaves(want), strict=True):
        found, expected = (f"{jnp.result_type(leaf)}{list(np.shape(leaf))}" for leaf in (a, b))
        require(found == expected, f"{what} has {found} at `{name}`, not {expected}")


def close(got: Tree, want: Tree, what: str, tolerance: float = 1e-9) -> None:
    """Require one layout and close numbers, with no NaN."""
    same_layout(got, want, what)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(numbers_of(a), numbers_of(b), tolerance, tolerance, equal_nan=False, err_msg=what)
