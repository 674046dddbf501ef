"""Functions from a model and its trees to another model and its trees. None changes what it is given."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.core.caches import cached_by_layer
from luxpy.core.calls import subject
from luxpy.core.checks.trees import check_trees
from luxpy.core.edits import copied, restricted, with_entries
from luxpy.core.errors import ArgumentError, LuxError, ShapeError, StructureError, naming, suggestion
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.layout import layout
from luxpy.core.node import walk
from luxpy.core.trees import Path, Tree, describe, dotted, subtree
from luxpy.core.vector import ParamVector, as_tree
from luxpy.layers.basic import as_layer
from luxpy.layers.rewired import Frozen, Home, Tied, homes

Triple: TypeAlias = tuple[Layer, Tree, Tree]


@naming("freeze")
def freeze(model: Layer, params: Tree, state: Tree, *paths: str) -> Triple:
    """Move weights from params to the state, where no gradient, optimizer or weight decay reaches them.

    A path names a layer, such as `"trunk"`, or one weight, such as `"trunk.layer_1.bias"`. With no path, all weights
    freeze. A layer without weights may be among the paths. A shared weight freezes wherever it is used. Modes are left
    alone, so a frozen BatchNorm in train mode still updates its statistics.

    Returns:
        The new model, params and state. Each frozen weight is under `frozen_params` in the state of its layer.

    Examples:
        >>> model = lux.MLP((2, 8, 1))
        >>> model, params, state = lux.freeze(model, *lux.setup(0, model), "layer_1")
        >>> params["layer_1"], sorted(state["layer_1"]["frozen_params"])
        ({}, ['bias', 'weight'])
    """
    tree, state = _checked(model, params, state)
    weightless = [dotted(path) for path, _ in walk(model) if dotted(path) not in _weights_below(model)]
    names = [name for name in paths if name not in weightless] or paths or [""]  # to freeze nothing at all is a slip
    chosen = {homes(model)[path] for name in names for path in _matches(model, name).values()}
    fresh = {home.path for home in chosen if home.kind == "params"}
    if isinstance(model, Frozen):  # one wrapper serves, however often this is called
        tree, state = model.lux_inner_trees(tree, state)
        fresh.update(model.paths)
        model = model.layer
    if fresh:
        model = Frozen(model, tuple(sorted(fresh, key=dotted)))
        tree, state = model._outer_trees(tree, state)
    return model, _like(params, tree), state


@naming("unfreeze")
def unfreeze(model: Layer, params: Tree, state: Tree) -> Triple:
    """Undo every `freeze` within a model, and return the model, params and state. Shared weights stay shared."""
    tree, state = _checked(model, params, state)
    weights = {}

    def thaw(place: Path, layer: Layer) -> Layer:
        if isinstance(layer, Frozen):
            weights.update({place + path: subtree(state, place + home.path) for path, home in layer._moves().items()})
            return thaw(place, layer.layer)
        if all(home.kind == "params" for home in homes(layer).values()):
            return layer
        return layer._lux_map_children(lambda below, child: thaw(place + below, child))

    model = thaw((), model)
    tree, state = _checked(model, with_entries(tree, weights), restricted(state, layout(model, "state")))
    return model, _like(params, tree), state


@naming("share_parameters")
def share_parameters(model: Layer, params: Tree, *groups: Sequence[str]) -> tuple[Layer, Tree]:
    """Make the layers or weights of each group use the same params, and return the new model and params.

    A group is a tuple of paths. Its weights are stored once, with the values and at the place of the first path, and
    get the sum of the gradients. The state is not shared, and stays as it is. Only the first of a group may be frozen.

    Examples:
        >>> model = lux.MLP((4, 4, 4))
        >>> model, params = lux.share_parameters(model, lux.setup(0, model)[0], ("layer_1", "layer_2"))
        >>> params["layer_2"], lux.parameter_count(model)
        ({}, 20)
    """
    tree, _ = _checked(model, params, layout(check_layer_given(model), "state"))
    ties: dict[Path, Path] = {}
    taken: dict[Home, Path] = {}
    for group in groups or [()]:
        for members in _members(model, group):
            stored = {homes(model)[path]: path for path in reversed(members)}  # some may be shared already
            if len(set(members)) < len(members) or not taken.keys().isdisjoint(stored):
                twice = next(path for path in members if members.count(path) > 1 or homes(model)[path] in taken)
                raise ArgumentError(
                    f"expects each weight in one group, once, but got `{dotted(twice)}` again. "
                    "List all the paths that share a weight in a single group."
                )
            taken |= stored
            del stored[homes(model)[members[0]]]
            for home, path in stored.items():
                if home.kind == "state":
                    raise ArgumentError(
                        f"expects only the first path of a group to be frozen, but `{dotted(path)}` is. "
                        "Put it first, or share before freezing."
                    )
                ties[home.path] = members[0]
    if ties:
        model = Tied(model, tuple(sorted(ties.items(), key=lambda tie: dotted(tie[0]))))
        tree, _ = model._outer_trees(tree, {})
    return model, _like(params, tree)


def _members(model: Layer, group: Any) -> list[list[Path]]:
    """Return, for each weight of a group, its path in each member."""
    if not isinstance(group, tuple | list) or len(group) < 2:
        raise ArgumentError(
            f"expects each group to be a tuple of two or more paths, but got {describe(group)}. "
            'Write `share_parameters(model, params, ("encoder", "decoder"))`.'
        )
    matches = [_matches(model, name) for name in group]
    shapes = [{rest: _shape(model, path) for rest, path in sorted(match.items())} for match in matches]
    for name, other in zip(group, shapes, strict=True):
        if other != shapes[0]:
            first, this = (shape.get("", shape) for shape in (shapes[0], other))
            raise ShapeError(
                f"expects the same weights and shapes throughout a group, but got {first} at `{group[0]}` and {this} "
                f"at `{name}`. Build the layers alike, or name only the weights that match."
            )
    return [[match[rest] for match in matches] for rest in matches[0]]


@naming("layer_map")
def layer_map(f: Callable[[Layer, Tree, Tree, str], Triple], model: Layer, params: Tree, state: Tree) -> Triple:
    """Replace each innermost layer and its trees with `f(layer, params, state, path)`, in the model's order.

    `f` returns `(layer, params, state)`, and so does this. `path` is a string such as `"trunk.layer_1"`. A layer that
    stores its child's trees in another form, as WeightNorm and StatefulRecurrentCell do, counts as innermost. Frozen
    and shared weights come to `f` as ordinary params, and stay frozen or shared.

    Examples:
        >>> def zero_bias(layer, params, state, path):
        ...     return layer, params | {"bias": 0 * params["bias"]}, state
        >>> model = lux.MLP((2, 8, 1))
        >>> model, params, state = lux.layer_map(zero_bias, model, *lux.setup(0, model))
        >>> bool(params["layer_1"]["bias"].any())
        False
    """
    if isinstance(f, Layer) or not callable(f):
        raise StructureError(f"expects a function first, but got {describe(f)}. Call it as `layer_map(f, model, ...)`.")

    def visit(layer: Layer, params: Tree, state: Tree, path: Path) -> Triple:
        if isinstance(layer, Frozen | Tied):
            return _rewire(layer, params, state, visit(layer.layer, *layer.lux_inner_trees(params, state), path), path)
        if not _holds_plainly(layer):
            result = f(layer, copied(params), copied(state), dotted(path))
            if not (isinstance(result, tuple) and len(result) == 3):
                raise StructureError(
                    f"expects (layer, params, state) from `f` for {subject(layer, path)}, but got {describe(result)}. "
                    "Return all three, changed or not."
                )
            layer = as_layer(result[0], dotted(path) or "model")
            return layer, *_checked(layer, *result[1:], path)
        new = {}
        for place, child in layer._lux_children.items():
            new[place] = visit(child, subtree(params, place), subtree(state, place), path + place)
        return (
            layer._lux_map_children(lambda place, _: new[place][0]),
            with_entries(params, {place: triple[1] for place, triple in new.items()}),
            with_entries(state, {place: triple[2] for place, triple in new.items()}),
        )

    model, tree, state = visit(model, *_checked(model, params, state), ())
    return model, _like(params, tree), state


def _holds_plainly(layer: Layer) -> bool:
    """Tell whether a layer has children, and each child's trees lie at its place as they are."""
    return bool(layer._lux_children) and all(
        subtree(layout(layer, kind), place) == layout(child, kind)
        for place, child in layer._lux_children.items()
        for kind in ("params", "state")
    )


def _rewire(wrapper: Frozen | Tied, params: Tree, state: Tree, inner: Triple, place: Path) -> Triple:
    """Put a wrapper, whose trees were `params` and `state`, around what has become of its layer."""
    layer, new_params, new_state = inner
    ties = wrapper.ties if isinstance(wrapper, Tied) else [(path, path) for path in wrapper.paths]
    for copy, source in ties:
        name, found = dotted(place + copy), homes(layer)
        if (
            found.get(copy) != Home("params", copy)
            or source not in found
            or _shape(layer, copy) != _shape(layer, source)
        ):
            raise StructureError(
                f"expects `f` to keep `{name}`, which is frozen or shared, but got a layer that it no longer fits. "
                "Map the layers first, and freeze or share afterwards."
            )
        old, new = wrapper._moves()[copy].read(params, state), subtree(new_params, copy)
        if not (_equal(new, found[source].read(new_params, new_state)) or _equal(new, old)):
            raise StructureError(
                f"expects one value for a shared weight, but `f` gave `{name}` another than "
                f"`{dotted(place + source)}`. Change it at that path, or at all its paths alike."
            )
    wrapper = wrapper._lux_replace(layer=layer)
    return wrapper, *wrapper._outer_trees(new_params, new_state)


def _equal(a: Tree, b: Tree) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(x is y or np.array_equal(x, y) for x, y in pairs)


def _shape(model: Layer, path: Path) -> Tree:
    return jax.tree.map(np.shape, homes(model)[path].read(layout(model, "params"), layout(model, "state")))


def _matches(model: Layer, name: Any) -> dict[str, Path]:
    """Return the paths of the weights at or below a dotted path, each under the rest of its name."""
    if not isinstance(name, str):
        raise ArgumentError(
            f'expects a path such as "trunk.layer_1", but got {describe(name)}. Give each path as a string of its own.'
        )
    known = _weights_below(model)
    if name not in known:
        longer = sorted(other for other in known if other.endswith(f".{name}"))
        hint = f" Did you mean {longer[0]!r}?" if longer else suggestion(name, known)
        raise ArgumentError(
            f"expects a path that leads to weights, but got {name!r}, which matches none.{hint} "
            "lux.summary(model) lists the paths."
        )
    return known[name]


@cached_by_layer
def _weights_below(model: Layer) -> dict[str, dict[str, Path]]:
    index: dict[str, dict[str, Path]] = {}
    for path in homes(model):
        for length in range(len(path) + 1):
            index.setdefault(dotted(path[:length]), {})[dotted(path[length:])] = path
    return index


def _checked(model: Layer, params: Tree, state: Tree, place: Path = ()) -> tuple[Tree, Tree]:
    """Require the trees of this model, and return them in new, plain dicts."""
    check_layer_given(model)
    try:
        check_trees(model, as_tree(params), state)
    except LuxError as error:
        layer, below = vars(error).pop("_culprit", (model, ()))
        error.path, error.args = dotted(place + below), (f"{subject(layer, place + below)} {error}",)
        raise
    return copied(params), copied(state)


def _like(given: Tree, params: Tree) -> Tree:
    return ParamVector(params) if isinstance(given, ParamVector) else params
