"""The rules of the layer contract."""

import copy
import pickle
import re
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.display import label
from luxpy.core.dtypes import cast
from luxpy.core.errors import naming, warn
from luxpy.core.inputs import as_input
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.model import apply, setup
from luxpy.core.modes import testmode
from luxpy.core.trees import Tree
from luxpy.core.vector import ParamVector
from luxpy.testing.rules import blame, close, is_inexact, require, rules_without, same_layout


@naming("check_layer")
def check_layer(layer: Layer, x: Any, *, skip: Collection[str] = ()) -> None:
    """Raise `AssertionError`, naming the broken rule, unless a layer keeps the contract on the input `x`.

    The rules, by the names that `skip` takes:

    - `equality`: a copy is equal, and has the same hash.
    - `pickle`: so is an unpickled copy. A lambda, or a class or function defined within a function, only warns:
      Python cannot pickle those.
    - `scan`: the state goes out as it came in, so it is a `lax.scan` carry.
    - `jit`: eager and compiled calls agree, in train mode and in test mode.
    - `vmap`: mapping over inputs equals a loop.
    - `vector`: a ParamVector gives what the tree gives.
    - `derivatives`: the first and second, forward and reverse, equal finite differences. Keep `x` off any kink.
    - `float64`, `bfloat16`: with params and input of that dtype, the output has it too, and the state keeps its own.
    - `cuda`: it lowers for CUDA with no host callback. That needs no GPU.

    Numbers are compared in float64, whether or not x64 is on.
    """
    layer, rules = check_layer_given(layer, "layer"), rules_without(skip, _RULES)
    with jax.enable_x64():
        x = cast(as_input(x), jnp.float64)
        params, state = setup(0, layer, dtype=jnp.float64)
        apply(layer, x, params, state)  # an input that does not fit raises the layer's own error
        for name, rule in rules.items():
            with blame(layer, name):
                rule(layer, x, params, state)


def _equality(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    twin = copy.copy(layer)
    require(twin == layer and hash(twin) == hash(layer), "a copy differs from it")


def _pickle(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    try:
        twin = pickle.loads(pickle.dumps(layer))
    except (pickle.PicklingError, AttributeError) as error:
        if not re.search("<locals>|<lambda>", str(error)):
            raise
        warn(f"{label(layer)} does not pickle, as it holds something that no module names: {error}")
        return
    if twin != layer:  # functions are compared by identity, and unpickling may build them anew
        close(
            apply(twin, x, params, state),
            apply(layer, x, params, state),
            "the unpickled layer's result",
        )


def _scan(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    _, once = apply(layer, x, params, state)
    same_layout(once, state, "the new state")
    last, ys = jax.lax.scan(lambda state, _: apply(layer, x, params, state)[::-1], state, length=2)
    close(
        (jax.tree.map(lambda y: np.asarray(y)[1], ys), last),
        apply(layer, x, params, once),
        "a scan's second step",
    )


def _jit(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    for mode in (state, testmode(state)):
        close(apply(layer, x, params, mode), layer(x, params, mode), "the compiled result")


def _vmap(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    inputs = [x, jax.tree.map(lambda leaf: np.asarray(leaf) * 0.9 if is_inexact(leaf) else leaf, x)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *inputs)
    mapped = jax.jit(jax.vmap(lambda x: layer(x, params, state)[0], axis_size=2))(stacked)
    looped = jax.tree.map(lambda *leaves: np.stack(leaves), *(apply(layer, x, params, state)[0] for x in inputs))
    close(mapped, looped, "the mapped output")


def _vector(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    got = jax.jit(lambda params: layer(x, ParamVector(params), state))(params)
    close(got, apply(layer, x, params, state), "the result from a ParamVector")


def _derivatives(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    """Compare derivatives along a random line through params and input, of a random projection of the output."""
    rng = np.random.default_rng(0)

    def noise(tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), tree)

    direction, weights = noise((x, params)), noise(apply(layer, x, params, state)[0])

    def value(t: jax.Array) -> jax.Array:
        moved_x, moved_params = jax.tree.map(
            lambda leaf, d: leaf + t * d if is_inexact(leaf) else leaf, (x, params), direction
        )
        terms = jax.tree.map(lambda y, w: jnp.real(y * w).sum(), layer(moved_x, moved_params, state)[0], weights)
        return jnp.asarray(sum(jax.tree.leaves(terms)), jnp.float64)

    def forward(f: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
        return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t),))[1]

    step = 1e-6
    for name, derive in (("forward", forward), ("reverse", jax.grad)):
        orders = jax.jit(lambda t, derive=derive: (value(t), derive(value)(t), derive(derive(value))(t)))
        below, here, above = (np.array(orders(np.float64(t))) for t in (-step, 0, step))
        close(here[1:], (above - below)[:2] / (2 * step), f"the first and second derivative in {name} mode", 1e-5)


def _keeps(dtype: Any) -> Callable[[Layer, Any, Tree, Tree], None]:
    def rule(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
        params, state = jax.eval_shape(lambda: setup(0, layer, dtype=dtype))
        with warnings.catch_warnings():  # this check chose the dtype, so advice against it is not for the user
            warnings.simplefilter("ignore", UserWarning)
            y, new_state = jax.eval_shape(lambda params, state: layer(cast(x, dtype), params, state), params, state)
        same_layout(new_state, state, "the new state")
        for what, tree in (("params", params), ("output", y)):
            found = {str(leaf.dtype) for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)}
            require(found <= {jnp.dtype(dtype).name}, f"its {what} came as {', '.join(sorted(found))}")

    return rule


def _cuda(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    trees = jax.eval_shape(lambda: (cast(x, jnp.float32), *setup(0, layer)))
    text = jax.jit(apply).trace(layer, *trees).lower(lowering_platforms=("cuda",)).as_text()
    require("callback" not in text, "it calls back to the host")


_RULES = {
    "equality": _equality,
    "pickle": _pickle,
    "scan": _scan,
    "jit": _jit,
    "vmap": _vmap,
    "vector": _vector,
    "derivatives": _derivatives,
    "float64": _keeps(jnp.float64),
    "bfloat16": _keeps(jnp.bfloat16),
    "cuda": _cuda,
}
