"""Making one value from several validation batches: by joining the batches, or by the rule that `combine` declares.

A *node* of a batch is an array, a `Padded` or a `Shared`. A *column* holds the corresponding node of every batch.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from luxpy.backend.leaves import is_key, numbers_of
from luxpy.core.errors import ArgumentError, ShapeError, suggestion
from luxpy.core.padded import Padded
from luxpy.core.samples import is_shared
from luxpy.core.trees import Tree, structure_of

_RULES: dict[str, Any] = {
    "mean": lambda values, counts: np.average(values, axis=0, weights=counts),
    "sum": lambda values, counts: np.sum(values, axis=0),
    "max": lambda values, counts: np.max(values, axis=0),
    "min": lambda values, counts: np.min(values, axis=0),
}


class Combine:
    """The argument `combine` of `fit`.

    Attributes:
        by_name: The rules that a dict declares.
        default: The rule that a single string declares, or None.
    """

    def __init__(self, given: Any) -> None:
        self.by_name: dict[str, str] = dict(given) if isinstance(given, Mapping) else {}
        self.default: str | None = None if isinstance(given, Mapping) else given
        for rule in self.by_name.values() if self.default is None else [self.default]:
            if not (isinstance(rule, str) and rule in _RULES):
                raise ArgumentError(
                    f"expects `combine` to be one of {list(_RULES)}, or a dict of those by name, but got {rule!r}. "
                    'For an objective that is a mean over samples, pass `combine="mean"`.'
                )

    def rule(self, name: str) -> str | None:
        """Return the rule that is declared for a value, or None."""
        return self.by_name.get(name, self.default)

    def check_names(self, names: Collection[str]) -> None:
        """Raise if a rule is declared for a value that the validation does not give."""
        for name in self.by_name:
            if name not in names:
                fix = suggestion(name, names) or " Remove that entry."
                raise ArgumentError(f"expects the names in `combine` to be among {list(names)}, but got {name!r}.{fix}")


def combined(rule: Any, values: Sequence[Any], counts: Sequence[float]) -> np.ndarray:
    """Combine the values of the batches by a rule. `counts` are the weights of a mean."""
    shapes = sorted(set(map(np.shape, values)))
    if len(shapes) > 1:
        raise ShapeError(
            f"expects a value of one shape from every validation batch, to combine them by {rule!r}, but got shapes "
            f"{shapes[:4]}. Reduce the value to a scalar."
        )
    return _RULES[rule](np.asarray(values, np.float64), counts)


class CannotJoin(Exception):
    """The batches cannot be joined. The message gives the reason."""


def undeclared(names: Sequence[str], reason: Any) -> ArgumentError:
    """Return the error for values that need the joined batches, which are not available for this `reason`."""
    example = dict.fromkeys(names, "mean")
    return ArgumentError(
        f"expects validation batches that it can join, to compute {list(names)} on all samples at once, but {reason}. "
        f"Declare how the values of the batches make one value, as in `combine={example}`. The rules are 'mean' "
        "(weighted by the number of samples), 'sum', 'max' and 'min'."
    )


def is_node(tree: Any) -> bool:
    """Tell whether a pytree is a `Padded` or a `Shared`, which counts as a single node."""
    return isinstance(tree, Padded) or is_shared(tree)


def shape_of(node: Any) -> tuple[int, ...]:
    """Return the shape of an array, or of the values of a `Padded`."""
    return np.shape(node.values if isinstance(node, Padded) else node)


def sample_shapes(batch: Tree) -> list[tuple[int, ...]]:
    """Return the shapes of the nodes that have an axis of samples: all but the scalars and the `Shared` nodes."""
    nodes = jax.tree.leaves(batch, is_leaf=is_node)
    return [shape_of(node) for node in nodes if not is_shared(node) and shape_of(node)]


def sample_count(batch: Tree) -> int:
    """Return the number of samples in a batch. Raise unless all its arrays agree on it."""
    shapes = sample_shapes(batch)
    if len({shape[0] for shape in shapes}) > 1:
        raise ShapeError(
            "expects the arrays of a validation batch to have the same length on their first axis, but got shapes "
            f"{shapes}. Wrap each array that has no axis of samples, such as query points, in lux.Shared. If such an "
            "array differs between the batches, also pass `combine`."
        )
    return shapes[0][0] if shapes else 1


def joined(batches: Sequence[Tree]) -> Tree:
    """Concatenate batches on the host along the axis of samples, or raise `CannotJoin`.

    `Padded` sequences are padded to the longest length. A scalar or a `Shared` node must be the same in all batches.
    """
    if len(batches) == 1:
        return batches[0]
    structure = structure_of(batches[0], is_node)
    if any(structure_of(batch, is_node) != structure for batch in batches):
        raise CannotJoin("the batches differ in their structure")
    columns = zip(*(structure.flatten_up_to(batch) for batch in batches), strict=True)
    return structure.unflatten([_joined_column(column) for column in columns])


def _joined_column(column: Sequence[Any]) -> Any:
    first = column[0]
    if any(structure_of(node) != structure_of(first) for node in column):
        raise CannotJoin("an array is Padded or Shared in some batches only")
    if is_shared(first) or not shape_of(first):
        if not all(node is first or _is_equal(first, node) for node in column):
            raise CannotJoin("a scalar or a Shared array differs between the batches")
        return first
    if not isinstance(first, Padded):
        return _concatenated(column)
    pairs = [(node.values, node.mask) for node in column]
    if all(mask.ndim == 2 for _, mask in pairs):
        longest = max(mask.shape[1] for _, mask in pairs)
        pairs = [(_padded_to(values, longest), _padded_to(mask, longest)) for values, mask in pairs]
    return Padded.tree_unflatten(None, map(_concatenated, zip(*pairs, strict=True)))


def _concatenated(arrays: Sequence[Any]) -> Any:
    first = np.shape(arrays[0])
    for shape in map(np.shape, arrays):
        if shape[1:] != first[1:] or not shape:
            raise CannotJoin(f"an array has shape {first} in one batch and {shape} in another")
    return jax.numpy.concatenate(arrays) if is_key(arrays[0]) else np.concatenate(arrays)


def _is_equal(a: Tree, b: Tree) -> bool:
    """Tell whether two pytrees of one structure have the same values."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.array_equal(numbers_of(x), numbers_of(y), equal_nan=True) for x, y in pairs)


def _padded_to(array: Any, length: int) -> np.ndarray:
    """Append zeros along axis 1, the time axis, up to `length`."""
    widths = [(0, 0)] * array.ndim
    widths[1] = (0, length - array.shape[1])
    return np.pad(array, widths)
