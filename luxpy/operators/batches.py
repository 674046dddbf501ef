"""Mini-batches over input functions and query points together."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_size
from luxpy.core.errors import ArgumentError, ShapeError, naming
from luxpy.core.inputs import as_input
from luxpy.core.padded import Padded, where
from luxpy.core.trees import Tree


@jax.tree_util.register_pytree_node_class
class OperatorBatches:
    """Data for `fit` that draws, for each step, some functions and some of their query points.

    It is a function `(key, step) -> ((u, y), s)`, so the arrays stay on the device and each draw is compiled into the
    step. A batch holds no function or point twice, and all are equally likely.

    Args:
        u: `(count, ...)`, the input functions; for a MIONet, a tuple of such arrays.
        y: `(points, dim)` for all functions, or `(count, points, dim)` for each its own.
        s: `(count, points, ...)`, the targets, or a `Padded` of them.
        functions: How many functions a batch has. By default all.
        points: How many points a batch has for each function. By default all.
        mask: `(count, points)`, true for the real points of functions that have unequal numbers of them. The batch's
            target is then a `Padded`, whose masked entries the losses leave out, whatever `y` and `s` hold there.

    Examples:
        >>> batches = lux.OperatorBatches(*lux.datasets.antiderivative(50), functions=8, points=20)
        >>> (u, y), s = batches(jax.random.key(0), 0)
        >>> u.shape, s.shape
        ((8, 100), (8, 20))
    """

    @naming("OperatorBatches")
    def __init__(
        self, u: Tree, y: Any, s: Any, *, functions: int | None = None, points: int | None = None, mask: Any = None
    ) -> None:
        if mask is not None and isinstance(s, Padded):
            raise ArgumentError("expects one mask, but got `mask` and a Padded. Leave one out.")
        u = jax.tree.map(as_array, as_input(u), is_leaf=lambda node: isinstance(node, list))
        y, s = as_array(as_input(y)), s if isinstance(s, Padded) else as_array(s)
        s = s if mask is None else Padded(s, mask=mask)
        shape = (s.values if isinstance(s, Padded) else s).shape
        shapes = [leaf.shape for leaf in jax.tree.leaves(u)]
        if (
            len(shape) < 2
            or 0 in shape
            or {each[:1] for each in shapes} != {shape[:1]}
            or y.shape[:-1] not in (shape[1:2], shape[:2])
        ):
            raise ShapeError(
                "expects u (count, ...), y (points, dim) or (count, points, dim), and s (count, points, ...), but got "
                f"{', '.join(map(str, shapes))}, {y.shape} and {shape}. For points on a line, use `y[..., None]`."
            )
        if isinstance(s, Padded):  # the model sees every point, and a NaN among them would reach the gradient
            y = where(s.mask if y.ndim == 3 else s.mask.any(axis=0), y)
        asked = zip(("functions", "points"), (functions, points), shape, strict=False)
        self._sizes = tuple(
            total if size is None else min(check_size(name, size), total) for name, size, total in asked
        )
        self._arrays = u, y, s

    def __call__(self, key: jax.Array, step: Any = 0) -> tuple[tuple[Tree, Any], Any]:
        u, y, s = self._arrays
        totals = jax.tree.leaves(s)[0].shape
        rows, columns = map(_choose, jax.random.split(key), self._sizes, totals)

        def cut(array: jax.Array) -> jax.Array:
            return array[rows] if self._sizes[1] == totals[1] else array[rows[:, None], columns]

        y = cut(y) if y.ndim == 3 else y[columns]
        return (jax.tree.map(lambda leaf: leaf[rows], u), y), jax.tree.map(cut, s)

    def _lux_settings(self) -> str:
        """Return all that decides which samples a step gets."""
        return str([self._sizes, jax.tree.leaves(self._arrays[2])[0].shape[:2]])

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        return self._arrays, self._sizes

    @classmethod
    def tree_unflatten(cls, sizes: tuple[int, ...], arrays: Iterable[Any]) -> Self:
        batches = object.__new__(cls)
        batches._sizes, (u, y, s) = sizes, arrays
        batches._arrays = u, y, s
        return batches


def _choose(key: jax.Array, size: int, total: int) -> jax.Array:
    """Draw one index from each of `size` even parts of a randomly turned range: distinct, and with no sort."""
    if size == total:
        return jnp.arange(total)
    edges = np.arange(size + 1) * total // size
    drawn = jax.random.randint(key, (size + 1,), np.append(edges[:-1], 0), np.append(edges[1:], total))
    return (drawn[:-1] + drawn[-1]) % total
