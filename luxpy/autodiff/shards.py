"""Following the points through `jax.shard_map`, whose body sees one block of each array."""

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
    """Walk the body once for each device. An exchange between devices has no rule, so its owners are a guess."""
    program, sizes = eqn.params["jaxpr"], dict(eqn.params["mesh"].shape)
    body = body_of(program)
    pieces: list[Trails] = [[] for _ in eqn.outvars]
    for position in itertools.product(*map(range, sizes.values())):
        device = {name: (index, sizes[name]) for name, index in zip(sizes, position, strict=True)}
        blocks = [
            trail and walk.trail(eqn, var, _block(trail, _region(spec, shape_of(var), device)), [trail])
            for trail, var, spec in zip(trails, body.invars, eqn.params["in_specs"], strict=True)
        ]
        found = walk.follow(program, blocks)
        for trail, var, spec, parts in zip(found, eqn.outvars, eqn.params["out_specs"], pieces, strict=True):
            if trail:
                owners = _in_whole(trail, _region(spec, trail.shape, device), shape_of(var))
                parts.append(walk.trail(eqn, var, owners, [trail]))
    return [walk.joined(eqn, var, parts) for var, parts in zip(eqn.outvars, pieces, strict=True)]


def _region(spec: Any, block: Shape, device: dict[str, tuple[int, int]]) -> list[slice]:
    """Return where a device's block lies in the whole array. `device` has its index and size on each mesh axis."""
    region = []
    for length, names in itertools.zip_longest(block, spec):
        number = 0
        for name in names if isinstance(names, tuple) else filter(None, [names]):
            index, size = device[name]
            number = number * size + index
        region.append(slice(number * length, (number + 1) * length))
    return region


def _block(whole: Trail, region: list[slice]) -> Owners:
    owners = whole.owners
    for axis, part in enumerate(region):
        owners = taken(owners, axis, part)
    return owners


def _in_whole(block: Trail, region: list[slice], shape: Shape) -> Owners:
    """Return the owners of an array of this shape that holds one block, and is zero elsewhere."""
    is_split = [length != size for length, size in zip(block.shape, shape, strict=True)]
    sizes = [size if split else own for size, own, split in zip(shape, block.owners.shape, is_split, strict=True)]
    owners = np.full(sizes, NOBODY, np.int32)
    owners[tuple(region)] = block.owners
    return owners
