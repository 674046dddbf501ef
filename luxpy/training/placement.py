"""Where `fit` keeps its arrays: on one device, or on a mesh."""

import contextlib
import dataclasses
import functools
import zlib
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from luxpy.backend.leaves import is_key, numbers_of
from luxpy.core.errors import ArgumentError, warn
from luxpy.core.samples import map_samples
from luxpy.core.trees import Tree, describe

_ROOM_WITHOUT_STATISTICS = 2**30


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Placement:
    """The shardings of a run and of its data.

    Attributes:
        whole: The sharding of an array that every device holds whole.
        of_run: The sharding of each leaf of the run.
        mesh: The mesh, with Auto axes, or None for one device.
    """

    whole: Any
    of_run: tuple[Any, ...]
    mesh: Mesh | None

    @classmethod
    def of(cls, run: Tree, mesh: Any) -> "Placement":
        """Place a run on the given mesh or, without one, where its params already are."""
        shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(run)]
        mesh = mesh_of(run) if mesh is None else mesh
        if mesh is None:
            whole = next(filter(None, shardings), None) or jax.device_put(0).sharding
            return cls(whole, (whole,) * len(shardings), None)
        if not isinstance(mesh, Mesh):
            raise ArgumentError(
                f"expects a jax.sharding.Mesh for `mesh`, but got {describe(mesh)}. "
                'Make one with jax.make_mesh((jax.device_count(),), ("data",)).'
            )
        # Under Explicit axes every gather and scan of every layer would need its output's sharding spelt out.
        mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        return cls(NamedSharding(mesh, PartitionSpec()), tuple(_on(mesh, sharding) for sharding in shardings), mesh)

    def is_one_cpu(self) -> bool:
        """Tell whether the run is on a single CPU device."""
        return [device.platform for device in self.whole.device_set] == ["cpu"]

    def is_gpu(self) -> bool:
        """Tell whether the run is on one GPU or several."""
        return next(iter(self.whole.device_set)).platform == "gpu"

    def is_one_host(self) -> bool:
        """Tell whether this process has all the devices, so that no other must act in step with it."""
        return self.whole.is_fully_addressable

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Make this mesh the current one, in place of any that the caller has set."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def put_run(self, run: Tree) -> Tree:
        """Move a run to its devices."""
        leaves, structure = jax.tree.flatten(run)
        shardings = [self.whole] * len(leaves) if self.mesh is None else list(self.of_run)
        if all(map(_lies_on, leaves, shardings)):
            return run
        if self.whole.is_fully_addressable:
            return jax.tree.unflatten(structure, jax.device_put(leaves, shardings))
        own = [leaf for leaf in leaves if leaf.is_fully_addressable]
        if len(set(self.from_every_host(checksum(own)))) > 1:
            raise ArgumentError(
                "expects the run to be the same on every host, but got different ones. Give lux.setup one seed on all."
            )
        return jax.tree.unflatten(structure, map(_from_own_copy, leaves, shardings))

    def put(self, data: Tree) -> Tree:
        """Give every device the whole of some data."""
        if self.whole.is_fully_addressable:
            return jax.device_put(data, self.whole)
        # Between hosts device_put would first send all the data around, to compare it.
        return jax.tree.map(lambda leaf: _from_own_copy(leaf, self.whole), data)

    def as_argument(self, data: Tree) -> Tree:
        """Return data for one compiled call. On one device the call itself takes a NumPy array faster than `put`."""
        if self.mesh is not None:
            return self.put(data)
        return jax.tree.map(
            lambda x: x if not isinstance(x, jax.Array) or _lies_on(x, self.whole) else self.put(x), data
        )

    def room(self) -> int:
        """Return how many bytes of data may stay on a device: a third of what is free, or on a CPU 1 GiB."""
        statistics = next(iter(self.whole.addressable_devices)).memory_stats() or {}
        if "bytes_limit" not in statistics:
            return _ROOM_WITHOUT_STATISTICS
        in_use = statistics["bytes_in_use"] if self.whole.is_fully_addressable else 0  # all hosts must agree
        return (statistics["bytes_limit"] - in_use) // 3

    def _data_axis(self) -> tuple[str, int]:
        """Return the name and size of the mesh's `data` or `batch` axis, or else of its first."""
        assert self.mesh is not None
        name = next((name for name in self.mesh.axis_names if name in ("data", "batch")), self.mesh.axis_names[0])
        return name, self.mesh.shape[name]

    def check_batch_size(self, size: int) -> None:
        """Warn if the devices cannot share the work on batches of this size."""
        if self.mesh is not None and size % (devices := self._data_axis()[1]):
            warn(
                f"A batch of {size} samples does not divide among {devices} devices, so each works on all of it. "
                f"The result is right, but a multiple of {devices} would be faster."
            )

    def split(self, batch: Tree) -> Tree:
        """While tracing, deal a batch's samples out to the devices.

        A batch that does not divide goes whole to each. XLA would pad it, and that of JAX 0.10 lets the padding into
        the gradient of an embedding.
        """
        if self.mesh is None:
            return batch
        axis, devices = self._data_axis()
        rows = NamedSharding(self.mesh, PartitionSpec(axis))

        def deal(leaf: Any) -> Any:
            if not np.ndim(leaf):
                return leaf
            return jax.lax.with_sharding_constraint(leaf, self.whole if len(leaf) % devices else rows)

        return map_samples(deal, batch)

    def pin(self, run: Tree) -> Tree:
        """While tracing, keep a run sharded as it came."""
        if self.mesh is None:
            return run
        leaves, structure = jax.tree.flatten(run)
        return jax.tree.unflatten(structure, jax.lax.with_sharding_constraint(leaves, list(self.of_run)))

    def gather(self, tree: Tree) -> Tree:
        """While tracing, give every device the whole of a result, so that every host can read it."""
        return tree if self.mesh is None else jax.lax.with_sharding_constraint(tree, self.whole)

    def leads(self) -> bool:
        """Tell whether this is the one host that writes files and shows progress."""
        return self.whole.is_fully_addressable or jax.process_index() == 0

    def from_every_host(self, number: int) -> list[int]:
        """Return each host's value of a number, so that all can decide alike. It waits for them all."""
        if self.whole.is_fully_addressable:
            return [number]
        from jax.experimental import multihost_utils

        with jax.set_mesh(None):
            return multihost_utils.process_allgather(np.int32(number)).tolist()

    def is_readable(self) -> bool:
        """Tell whether one host holds all of the run."""
        return all(sharding.is_fully_addressable or sharding.is_fully_replicated for sharding in self.of_run)

    def readable(self, tree: Tree) -> Tree:
        """Return a tree that one host can read. If that takes a transfer, every host must call this."""
        return tree if self.is_readable() else jax.device_put(tree, self.whole)

    def hand_back(self, run: Tree, given: Tree) -> Tree:
        """Return a trained run on the mesh that the given one lies on, whose axes may be Explicit."""
        mesh = mesh_of(given)
        if mesh is None or self.mesh is None or mesh.shape != self.mesh.shape:
            return run
        leaves, structure = jax.tree.flatten(run)
        shardings = [NamedSharding(mesh, sharding.spec) for sharding in self.of_run]
        return jax.tree.unflatten(structure, map(_moved, leaves, shardings))


def mesh_of(tree: Tree) -> Any:
    """Return the mesh that some array of a tree lies on, or None."""
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree))
    return next((sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)), None)


def _on(mesh: Mesh, sharding: Any) -> NamedSharding:
    spec = sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()
    if unknown := set(jax.tree.leaves(tuple(spec))) - set(mesh.axis_names):
        raise ArgumentError(
            f"expects params sharded over the axes of `mesh`, {mesh.axis_names}, but got some over {sorted(unknown)}. "
            "Pass the mesh that they lie on."
        )
    return NamedSharding(mesh, spec)


def _lies_on(leaf: Any, sharding: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.committed and leaf.sharding == sharding


def _moved(array: jax.Array, sharding: Any) -> jax.Array:
    if not array.sharding.is_equivalent_to(sharding, array.ndim):
        return jax.device_put(array, sharding)
    # Only the mesh's axis types change, which device_put cannot do for random keys on several hosts.
    return jax.make_array_from_single_device_arrays(array.shape, sharding, [s.data for s in array.addressable_shards])


def _from_own_copy(leaf: Any, sharding: Any) -> jax.Array:
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return _moved(leaf, sharding)
    if is_key(leaf):
        return jax.random.wrap_key_data(_from_own_copy(_numbers(leaf), sharding), impl=jax.random.key_impl(leaf))
    return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)


def _numbers(leaf: Any) -> np.ndarray:
    with jax.set_mesh(None):
        return numbers_of(leaf)


def checksum(tree: Tree) -> int:
    """Return a checksum of those arrays of a tree that this host holds whole."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if leaf.is_fully_addressable or leaf.is_fully_replicated]
    return functools.reduce(lambda total, leaf: zlib.crc32(_numbers(leaf).tobytes(), total), leaves, 0) >> 1
