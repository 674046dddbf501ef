"""The rule that passes owners through `jax.shard_map`, whose body sees one block of each array."""

import itertools
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff.dependence.constants import Constants
from luxpy.autodiff.dependence.lineage import Follower, Lineage, Lineages
from luxpy.autodiff.dependence.owners import NOBODY, Owners, Shape, taken
from luxpy.backend.jaxprs import body_of, shape_of


def follow_shard_map(walk: Follower, eqn: JaxprEqn, lineages: Lineages, constants: Constants) -> Lineages:
    """Return the lineages of the outputs of `jax.shard_map`, by analysing its body once per device.

    A collective operation, which exchanges data between devices, has no rule. So its result is unknown.
    """
    program = eqn.params["jaxpr"]
    body = body_of(program)
    mesh_sizes = dict(eqn.params["mesh"].shape)
    pieces: list[Lineages] = [[] for _ in eqn.outvars]  # for each output, the contribution of each device

    for position in itertools.product(*map(range, mesh_sizes.values())):
        device = {name: (index, mesh_sizes[name]) for name, index in zip(mesh_sizes, position, strict=True)}

        blocks: Lineages = []
        for lineage, var, spec in zip(lineages, body.invars, eqn.params["in_specs"], strict=True):
            if lineage is None:
                blocks.append(None)
                continue
            owners = _block(lineage, _region(spec, shape_of(var), device))
            blocks.append(walk.derived(eqn, var, owners, [lineage]))

        outputs = walk.follow(program, blocks)
        for lineage, var, spec, parts in zip(outputs, eqn.outvars, eqn.params["out_specs"], pieces, strict=True):
            if lineage:
                owners = _in_whole(lineage, _region(spec, lineage.shape, device), shape_of(var))
                parts.append(walk.derived(eqn, var, owners, [lineage]))
    return [walk.joined(eqn, var, parts) for var, parts in zip(eqn.outvars, pieces, strict=True)]


def _region(spec: Any, block: Shape, device: dict[str, tuple[int, int]]) -> list[slice]:
    """Return the slices of the whole array that a device's block covers.

    `spec` is the array's `PartitionSpec`. `device` maps the name of each mesh axis to the device's index along that
    axis and to the size of the axis.
    """
    region = []
    for length, entry in itertools.zip_longest(block, spec):
        block_number = 0
        for name in _mesh_axes(entry):
            index, size = device[name]
            block_number = block_number * size + index
        region.append(slice(block_number * length, (block_number + 1) * length))
    return region


def _mesh_axes(entry: Any) -> tuple[str, ...]:
    """Return the mesh axes in one entry of a `PartitionSpec`, which is None, a name or a tuple of names."""
    if isinstance(entry, tuple):
        return entry
    return (entry,) if entry else ()


def _block(whole: Lineage, region: list[slice]) -> Owners:
    """Return the owners of one region of an array."""
    owners = whole.owners
    for axis, part in enumerate(region):
        owners = taken(owners, axis, part)
    return owners


def _in_whole(block: Lineage, region: list[slice], shape: Shape) -> Owners:
    """Return the owners of an array of this shape that holds `block` in `region` and zeros elsewhere."""
    sizes = list(block.owners.shape)
    for axis, (length, size) in enumerate(zip(block.shape, shape, strict=True)):
        if length != size:  # the axis is split among devices, so the owners vary along it
            sizes[axis] = size
    owners = np.full(sizes, NOBODY, np.int32)
    owners[tuple(region)] = block.owners
    return owners
