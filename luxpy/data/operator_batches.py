"""Mini-batches that sample both the input functions and their query points.

The targets `s (count, points, ...)` are seen as a table: its *rows* are the functions, and its *columns* the points.
"""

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
from luxpy.core.trees import Tree
from luxpy.data.files import Stored, as_stored, in_memory
from luxpy.data.streamed import OnHost, check_mask_shape


@jax.tree_util.register_pytree_node_class
class OperatorBatches:
    """Training data for an operator network: at each step, some random functions at some random query points.

    Pass it to `lux.fit` as the data. It is a function `(key, step) -> ((u, y), s)` that selects matching entries of
    `u`, `y` and `s`. Unless the arrays are streamed, they stay on the device, and the sampling is compiled into the
    training step.

    Each batch is drawn independently, by stratified sampling with a random offset. So every function and every point is
    equally likely to be in a batch, and none is in it twice. All functions of a batch use the same point indices.

    Args:
        u: The input functions, `(count, ...)`. For a `MIONet`, pass a tuple of such arrays.
        y: The query points: `(points, dim)` if all functions share them, or `(count, points, dim)` if each function has
            its own.
        s: The targets, `(count, points, ...)`, as an array or a `Padded`.
        functions: The number of functions in a batch. `None`, or a number above `count`, takes all functions.
        points: The number of points per function in a batch. `None`, or a number above the total, takes all points.
        mask: For functions with different numbers of points, a boolean array `(count, points)` that is true for the
            real points. The targets of a batch are then a `Padded`, and the losses ignore its masked entries. `y` and
            `s` may hold anything at those entries, even NaN.
        stream: Whether the arrays stay on the host or in their files, from where each batch is read. `False` copies
            them all to the device at once. Both give the same batches. By default the data is streamed if an array
            other than a shared `y` is in a file (HDF5, Zarr or a memory map). That file must then stay open.

    Examples:
        >>> u, y, s = lux.datasets.antiderivative(50, sensors=10, points=30)
        >>> batches = lux.OperatorBatches(u, y, s, functions=8, points=20)
        >>> (u, y), s = jax.jit(batches)(jax.random.key(0))
        >>> u.shape, y.shape, s.shape
        ((8, 10), (20, 1), (8, 20))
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
            raise ArgumentError(
                "expects one mask, but got both `mask` and a Padded `s`, which has its own. "
                "Leave out `mask`, or pass `s` as a plain array."
            )
        u, y = unshare((u, y))
        if stream is None:
            y = as_stored(y)
            if isinstance(y, Stored) and y.ndim < 3:
                y = in_memory(y)  # shared points are always read whole, so they are no reason to stream
            stream = _should_stream((u, y, s, mask))

        convert = _on_host if check_flag("stream", stream) else _on_device
        u = jax.tree.map(convert, u, is_leaf=lambda node: isinstance(node, list))
        y = convert(y)
        # Streamed data keeps the targets and the mask as two arrays. On the device they form one Padded.
        if stream:
            if isinstance(s, Padded):
                s, mask = s.values, s.mask
            s = convert(s)
            mask = None if mask is None else convert(mask)
        elif not isinstance(s, Padded):
            s = convert(s)
            if mask is not None:
                s = Padded(s, mask=mask)

        s_shape = s.values.shape if isinstance(s, Padded) else s.shape
        _check_shapes([leaf.shape for leaf in jax.tree.leaves(u)], y.shape, s_shape)
        if isinstance(s, Padded):
            check_mask_shape(s.mask.shape, s_shape)
            # The model also runs on the masked points. Set them to zero, because a NaN there would reach the gradient.
            is_used = s.mask if y.ndim == 3 else s.mask.any(axis=0)
            y = where(is_used, y)

        self._sizes: tuple[int, ...] = (
            _batch_size("functions", functions, s_shape[0]),
            _batch_size("points", points, s_shape[1]),
        )
        self._arrays: tuple[Any, ...] = () if stream else (u, y, s)
        self._host = OnHost(u, y, s, mask) if stream else None

    def __call__(self, key: jax.Array, step: Any = 0) -> tuple[tuple[Tree, Any], Any]:
        """Draw one batch.

        Args:
            key: A JAX random key, which alone decides the batch.
            step: The number of the training step. `fit` passes it to every data function, and it is ignored here.

        Returns:
            The batch `((u, y), s)`, with `u (functions, ...)` and `s (functions, points, ...)`. `y` has the shape
                `(points, dim)` if the points are shared, and `(functions, points, dim)` otherwise.
        """
        rows, columns = self._lux_draw()(key)
        if self._host is not None:
            if is_concrete(rows) and is_concrete(columns):
                return jax.tree.map(jnp.asarray, self._host.read_one(rows, columns))
            return jax.pure_callback(self._host.read_one, self._lux_batch(), rows, columns, vmap_method="sequential")

        u, y, s = self._arrays
        has_all_points = self._sizes[1] == self._totals()[1]

        def select(array: jax.Array) -> jax.Array:
            return array[rows] if has_all_points else array[rows[:, None], columns]

        y = select(y) if y.ndim == 3 else y[columns]
        u = jax.tree.map(lambda leaf: leaf[rows], u)
        s = jax.tree.map(select, s)
        return (u, y), s

    def _totals(self) -> tuple[int, ...]:
        """Return the numbers of functions and of points in the whole data set."""
        if self._host is not None:
            return self._host.s.shape[:2]
        _, _, s = self._arrays
        return jax.tree.leaves(s)[0].shape[:2]

    def _lux_settings(self) -> str:
        """Describe the settings that decide which samples a step gets."""
        return str([self._sizes, self._totals()])

    # `fit` uses the next four methods to read streamed batches before the steps that need them.

    def _lux_streamed(self) -> Tree | None:
        """Return the streamed arrays that have one row per function, or None if `fit` must not read ahead."""
        # A subclass that overrides `__call__` may change the batches, so `fit` must call it.
        if self._host is None or type(self).__call__ is not OperatorBatches.__call__:
            return None
        return self._host.by_function()

    def _lux_draw(self) -> "_Draw":
        """Return the function that maps a key to the rows and columns of one batch."""
        return _Draw(self._sizes, self._totals())

    def _lux_read(self, indices: list[np.ndarray]) -> Tree:
        """Read several batches on the host, given their stacked rows and columns."""
        assert self._host is not None
        return self._host.read(*indices)

    def _lux_batch(self) -> Tree:
        """Return the shapes and dtypes of one streamed batch."""
        assert self._host is not None
        return self._host.shapes(*self._sizes)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return self._arrays, (self._sizes, self._host)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: Iterable[Any]) -> Self:
        batches = object.__new__(cls)
        batches._sizes, batches._host = static
        batches._arrays = tuple(arrays)
        return batches


def _should_stream(data: Tree) -> bool:
    """Return the default of `stream`: true if some array is in a file, and no array is a tracer."""
    leaves = jax.tree.leaves(data, is_leaf=is_number_list)
    has_files = any(isinstance(leaf, Stored) or is_stored(leaf) for leaf in leaves)
    return has_files and all(map(is_concrete, leaves))


def _on_device(value: Any) -> jax.Array:
    """Convert a value to a JAX array. An array in a file is read whole."""
    return as_array(in_memory(value) if isinstance(value, Stored) else value)


def _on_host(value: Any) -> Any:
    """Convert a value to a NumPy array. An array in a file stays there."""
    value = as_stored(value)
    return value if isinstance(value, Stored) else np.asarray(as_host_array(value))


def _check_shapes(u_shapes: list[tuple[int, ...]], y_shape: tuple[int, ...], s_shape: tuple[int, ...]) -> None:
    """Raise unless the arrays agree on the number of functions and on the number of points."""
    has_targets = len(s_shape) >= 2 and 0 not in s_shape
    u_matches = {shape[:1] for shape in u_shapes} == {s_shape[:1]}
    y_matches = y_shape[:-1] in (s_shape[1:2], s_shape[:2])
    if not (has_targets and u_matches and y_matches):
        raise ShapeError(
            "expects u (count, ...), y (points, dim) or (count, points, dim), and s (count, points, ...), but got "
            f"the shapes {', '.join(map(str, u_shapes))}, {y_shape} and {s_shape}. "
            "For points on a line, pass `y[..., None]`. If s is on a grid, flatten the grid to one axis of points."
        )


def _batch_size(name: str, requested: int | None, total: int) -> int:
    """Return how many of `total` functions or points a batch holds."""
    if requested is None:
        return total
    return min(check_size(name, requested), total)


@dataclasses.dataclass(frozen=True)
class _Draw:
    """A function that maps a key to the rows and the columns of one batch. It is hashable, so `jax.jit` can cache it.

    Attributes:
        sizes: The numbers of functions and of points in a batch.
        totals: The numbers of functions and of points in the whole data set.
    """

    sizes: tuple[int, ...]
    totals: tuple[int, ...]

    def __call__(self, key: jax.Array) -> list[jax.Array]:
        return list(map(_choose, jax.random.split(key), self.sizes, self.totals))


def _choose(key: jax.Array, size: int, total: int) -> jax.Array:
    """Draw `size` distinct indices below `total`, by stratified sampling with a random offset.

    The range is cut into `size` strata of nearly equal length, and one index is drawn from each. A common cyclic offset
    then makes all indices equally likely. Unlike a random permutation, this needs no sort.
    """
    if size == total:
        return jnp.arange(total)
    edges = np.arange(size + 1) * total // size
    # One call draws an index in each stratum and, as its last entry, the offset in [0, total).
    lower = np.append(edges[:-1], 0)
    upper = np.append(edges[1:], total)
    drawn = jax.random.randint(key, (size + 1,), lower, upper)
    indices, offset = drawn[:-1], drawn[-1]
    return (indices + offset) % total
