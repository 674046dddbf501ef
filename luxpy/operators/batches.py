"""Mini-batches over input functions and query points together."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_flag, check_size
from luxpy.core.errors import ArgumentError, ShapeError, naming
from luxpy.core.inputs import as_host_array, is_number_list, is_stored
from luxpy.core.padded import Padded, where
from luxpy.core.samples import unshare
from luxpy.core.stored import Stored, as_stored, in_memory
from luxpy.core.trees import Tree
from luxpy.operators.streamed import OnHost, check_mask_shape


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
        stream: True keeps the arrays on the host or in their files, and reads each batch from there. False puts them
            all on the device now. The batches are the same. By default only arrays in files (HDF5, Zarr, a memory map)
            are streamed, and the files must then stay open.

    Examples:
        >>> batches = lux.OperatorBatches(*lux.datasets.antiderivative(50), functions=8, points=20)
        >>> (u, y), s = batches(jax.random.key(0), 0)
        >>> u.shape, s.shape
        ((8, 100), (8, 20))
    """

    _host: OnHost | None = None

    @naming("OperatorBatches")
    def __init__(
        self,
        u: Tree,
        y: Any,
        s: Any,
        *,
        functions: int | None = None,
        points: int | None = None,
        mask: Any = None,
        stream: bool | None = None,
    ) -> None:
        if mask is not None and isinstance(s, Padded):
            raise ArgumentError("expects one mask, but got `mask` and a Padded. Leave one out.")
        u, y = unshare((u, y))
        if stream is None:
            # Points that all functions share are read whole in any case.
            y = as_stored(y)
            y = in_memory(y) if isinstance(y, Stored) and y.ndim < 3 else y
            leaves = jax.tree.leaves((u, y, s, mask), is_leaf=is_number_list)
            has_files = any(isinstance(leaf, Stored) or is_stored(leaf) for leaf in leaves)
            stream = has_files and all(map(is_concrete, leaves))
        convert = _on_host if check_flag("stream", stream) else _on_device
        u = jax.tree.map(convert, u, is_leaf=lambda node: isinstance(node, list))
        y = convert(y)
        if stream:
            s, mask = (s.values, s.mask) if isinstance(s, Padded) else (s, mask)
            s, mask = convert(s), None if mask is None else convert(mask)
        else:
            s = s if isinstance(s, Padded) else convert(s)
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
            check_mask_shape(s.mask.shape, shape)
            y = where(s.mask if y.ndim == 3 else s.mask.any(axis=0), y)
        asked = zip(("functions", "points"), (functions, points), shape, strict=False)
        self._sizes = tuple(
            total if size is None else min(check_size(name, size), total) for name, size, total in asked
        )
        self._arrays: tuple[Any, ...] = () if stream else (u, y, s)
        self._host = OnHost(u, y, s, mask) if stream else None

    def __call__(self, key: jax.Array, step: Any = 0) -> tuple[tuple[Tree, Any], Any]:
        rows, columns = self._lux_draw()(key)
        if self._host is not None:
            if is_concrete(rows) and is_concrete(columns):
                return jax.tree.map(jnp.asarray, self._host.read_one(rows, columns))
            return jax.pure_callback(self._host.read_one, self._lux_batch(), rows, columns, vmap_method="sequential")
        u, y, s = self._arrays
        has_all_points = self._sizes[1] == self._totals()[1]

        def cut(array: jax.Array) -> jax.Array:
            return array[rows] if has_all_points else array[rows[:, None], columns]

        y = cut(y) if y.ndim == 3 else y[columns]
        return (jax.tree.map(lambda leaf: leaf[rows], u), y), jax.tree.map(cut, s)

    def _totals(self) -> tuple[int, ...]:
        return (jax.tree.leaves(self._arrays[2])[0] if self._host is None else self._host.s).shape[:2]

    def _lux_settings(self) -> str:
        """Return all that decides which samples a step gets."""
        return str([self._sizes, self._totals()])

    # With the next four methods, `fit` reads streamed batches ahead of their steps.

    def _lux_streamed(self) -> Tree | None:
        # A subclass may change the batches, so its own call must be traced.
        if self._host is None or type(self).__call__ is not OperatorBatches.__call__:
            return None
        return self._host.by_function()

    def _lux_draw(self) -> "_Draw":
        return _Draw(self._sizes, self._totals())

    def _lux_read(self, indices: list[np.ndarray]) -> Tree:
        assert self._host is not None
        return self._host.read(*indices)

    def _lux_batch(self) -> Tree:
        assert self._host is not None
        return self._host.shapes(*self._sizes)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return self._arrays, (self._sizes, self._host)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: Iterable[Any]) -> Self:
        batches = object.__new__(cls)
        (batches._sizes, batches._host), batches._arrays = static, tuple(arrays)
        return batches


def _on_device(value: Any) -> jax.Array:
    return as_array(in_memory(value) if isinstance(value, Stored) else value)


def _on_host(value: Any) -> Any:
    value = as_stored(value)
    return value if isinstance(value, Stored) else np.asarray(as_host_array(value))


@dataclasses.dataclass(frozen=True)
class _Draw:
    """The function from a key to the indices of one batch's functions and points."""

    sizes: tuple[int, ...]
    totals: tuple[int, ...]

    def __call__(self, key: jax.Array) -> list[jax.Array]:
        return list(map(_choose, jax.random.split(key), self.sizes, self.totals))


def _choose(key: jax.Array, size: int, total: int) -> jax.Array:
    """Draw one index from each of `size` even parts of a randomly turned range: distinct, and with no sort."""
    if size == total:
        return jnp.arange(total)
    edges = np.arange(size + 1) * total // size
    drawn = jax.random.randint(key, (size + 1,), np.append(edges[:-1], 0), np.append(edges[1:], total))
    return (drawn[:-1] + drawn[-1]) % total
