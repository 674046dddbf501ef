"""The rule that passes owners through `jax.shard_map`, whose body sees one block of each array."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.extend.core import JaxprEqn

from luxpy.autodiff.constants import Constants
from luxpy.autodiff.owners import NOBODY, Owners, Shape, shape_of, taken
from luxpy.autodiff.trails import Trail, Trails
from luxpy.backend.jaxprs import body_of

if TYPE_CHECKING:
    from luxpy.autodiff.walk import Walk


def follow_shard_map(walk: "Walk", eqn: JaxprEqn, trails: Trails, constants: Constants) -> Trails:
    """Return the trails of the outputs of `jax.shard_map`, by analysing its body once per device.

    A collective operation, which exchanges data between devices, has no rule. So its owners are a guess.
    """
    program = eqn.params["jaxpr"]
    body = body_of(program)
    mesh_sizes = dict(eqn.params["mesh"].shape)
    pieces: list[Trails] = [[] for _ in eqn.outvars]  # for each output, the contribution of each device

    for position in itertools.product(*map(range, mesh_sizes.values())):
        device = {name: (index, mesh_sizes[name]) for name, index in zip(mesh_sizes, position, strict=True)}

        blocks: Trails = []
        for trail, var, spec in zip(trails, body.invars, eqn.params["in_specs"], strict=True):
            if trail is None:
                blocks.append(None)
                continue
            owners = _block(trail, _region(spec, shape_of(var), device))
            blocks.append(walk.trail(eqn, var, owners, [trail]))

        outputs = walk.follow(program, blocks)
        for trail, var, spec, parts in zip(outputs, eqn.outvars, eqn.params["out_specs"], pieces, strict=True):
            if trail:
                owners = _in_whole(trail, _region(spec, trail.shape, device), shape_of(var))
                parts.append(walk.trail(eqn, var, owners, [trail]))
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


def _block(whole: Trail, region: list[slice]) -> Owners:
    """Return the owners of one region of an array."""
    owners = whole.owners
    for axis, part in enumerate(region):
        owners = taken(owners, axis, part)
    return owners


def _in_whole(block: Trail, region: list[slice], shape: Shape) -> Owners:
    """Return the owners of an array of this shape that holds `block` in `region` and zeros elsewhere."""
    sizes = list(block.owners.shape)
    for axis, (length, size) in enumerate(zip(block.shape, shape, strict=True)):
        if length != size:  # the axis is split among devices, so the owners vary along it
            sizes[axis] = size
    owners = np.full(sizes, NOBODY, np.int32)
    owners[tuple(region)] = block.owners
    return owners
