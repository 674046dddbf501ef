"""`check_layer` and its rules, which every layer should follow."""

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
    """Test that a layer works with JAX's transforms and with the rest of luxpy.

    The params and the state come from `lux.setup(0, layer)`. Values are compared in float64, whether or not x64 is on.
    These rules are tested:

    - `equality`: A copy of the layer equals the layer and has the same hash.
    - `pickle`: An unpickled copy equals the layer, or gives the same results. Python cannot pickle a lambda, or a class
      or function that is defined inside a function, so these only cause a warning.
    - `scan`: The new state has the structure, shapes and dtypes of the old state, so it can be a carry of `lax.scan`.
    - `jit`: The eager call and the compiled call agree, in train mode and in test mode.
    - `vmap`: `jax.vmap` over several inputs agrees with a loop over them.
    - `vector`: Params in a `ParamVector` give the same result as params in a dict.
    - `derivatives`: First and second derivatives, in forward and reverse mode, agree with finite differences.
    - `float64`, `bfloat16`: With params and input of this dtype, the output has this dtype too, and the call does not
      change the dtypes of the state.
    - `cuda`: The layer can be lowered for CUDA without a callback to the host. This needs no GPU and runs nothing.

    Args:
        layer: The layer to test.
        x: An input for the layer. Avoid points where the layer is not differentiable, such as 0 for `relu`.
        skip: The names of the rules to leave out.

    Raises:
        AssertionError: If the layer breaks a rule. The message names the rule.

    Examples:
        >>> def widen(x):
        ...     return x * np.float32(2)  # a mistake: this promotes bfloat16 to float32
        >>> try:
        ...     lux.testing.check_layer(lux.WrappedFunction(widen), np.ones(3), skip=["pickle", "derivatives"])
        ... except AssertionError as error:
        ...     print(error)
        WrappedFunction(widen) breaks the `bfloat16` rule: the dtype of its output is float32, not bfloat16
    """
    layer = check_layer_given(layer, "layer")
    rules = rules_without(skip, _RULES)
    with jax.enable_x64():
        x = cast(as_input(x), jnp.float64)
        params, state = setup(0, layer, dtype=jnp.float64)
        apply(layer, x, params, state)  # an input that does not fit raises the layer's own error
        for name, rule in rules.items():
            with blame(layer, name):
                rule(layer, x, params, state)


def _equality(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    duplicate = copy.copy(layer)
    require(duplicate == layer and hash(duplicate) == hash(layer), "a copy is not equal to it, or has another hash")


def _pickle(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    try:
        unpickled = pickle.loads(pickle.dumps(layer))
    except (pickle.PicklingError, AttributeError) as error:
        if not re.search("<locals>|<lambda>", str(error)):
            raise
        warn(
            f"{label(layer)} does not pickle, because it uses a lambda or a local class or function. If you need to "
            f"pickle the layer, move that definition to the top level of a module. Python reports: {error}"
        )
        return
    if unpickled != layer:  # functions are compared by identity, and unpickling may create new function objects
        close(apply(unpickled, x, params, state), apply(layer, x, params, state), "the unpickled layer's result")


def _scan(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    def step(state: Tree, _: None) -> tuple[Tree, Any]:
        y, state = apply(layer, x, params, state)
        return state, y

    _, second_state = apply(layer, x, params, state)
    same_layout(second_state, state, "the new state")
    last_state, outputs = jax.lax.scan(step, state, length=2)
    second_output = jax.tree.map(lambda y: np.asarray(y)[1], outputs)
    close((second_output, last_state), apply(layer, x, params, second_state), "the second step of a scan")


def _jit(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    for state_in_mode in (state, testmode(state)):
        close(apply(layer, x, params, state_in_mode), layer(x, params, state_in_mode), "the compiled result")


def _vmap(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    def output(x: Any) -> Any:
        return layer(x, params, state)[0]

    other_x = jax.tree.map(lambda leaf: np.asarray(leaf) * 0.9 if is_inexact(leaf) else leaf, x)
    mapped = jax.jit(jax.vmap(output, axis_size=2))(_stacked([x, other_x]))
    looped = _stacked([apply(layer, each, params, state)[0] for each in (x, other_x)])
    close(mapped, looped, "the output under jax.vmap")


def _stacked(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _vector(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    got = jax.jit(lambda params: layer(x, ParamVector(params), state))(params)
    close(got, apply(layer, x, params, state), "the result from a ParamVector")


def _derivatives(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    """Compare the derivatives of `value(t) = sum(weights * layer((x, params) + t * direction))` with differences.

    `direction` and `weights` are random, so this one scalar function depends on every entry of the Jacobian.
    """
    rng = np.random.default_rng(0)

    def noise(tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), tree)

    direction = noise((x, params))
    weights = noise(apply(layer, x, params, state)[0])

    def value(t: jax.Array) -> jax.Array:
        def move(leaf: Any, change: np.ndarray) -> Any:
            return leaf + t * change if is_inexact(leaf) else leaf

        moved_x, moved_params = jax.tree.map(move, (x, params), direction)
        output = layer(moved_x, moved_params, state)[0]
        terms = jax.tree.map(lambda y, weight: jnp.real(y * weight).sum(), output, weights)
        return jnp.asarray(sum(jax.tree.leaves(terms)), jnp.float64)

    def forward(f: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
        return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t),))[1]

    step = 1e-6
    for mode, derive in (("forward", forward), ("reverse", jax.grad)):
        orders = jax.jit(lambda t, derive=derive: (value(t), derive(value)(t), derive(derive(value))(t)))
        below, here, above = (np.array(orders(np.float64(t))) for t in (-step, 0, step))
        # The central differences of the orders 0 and 1 approximate the orders 1 and 2.
        differences = (above - below)[:2] / (2 * step)
        close(here[1:], differences, f"the first and second derivative in {mode} mode", 1e-5)


def _keeps(dtype: Any) -> Callable[[Layer, Any, Tree, Tree], None]:
    """Return the rule that a layer computes in `dtype` when its params and input have that dtype."""
    expected = jnp.dtype(dtype).name

    def rule(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
        params, state = jax.eval_shape(lambda: setup(0, layer, dtype=dtype))
        with warnings.catch_warnings():  # the user did not choose this dtype, so warnings about it would mislead
            warnings.simplefilter("ignore", UserWarning)
            y, new_state = jax.eval_shape(lambda params, state: layer(cast(x, dtype), params, state), params, state)
        same_layout(new_state, state, "the new state")
        for what, tree in (("params", params), ("output", y)):
            found = {str(leaf.dtype) for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)}
            require(found <= {expected}, f"the dtype of its {what} is {' and '.join(sorted(found))}, not {expected}")

    return rule


def _cuda(layer: Layer, x: Any, params: Tree, state: Tree) -> None:
    arguments = jax.eval_shape(lambda: (cast(x, jnp.float32), *setup(0, layer)))
    lowered = jax.jit(apply).trace(layer, *arguments).lower(lowering_platforms=("cuda",))
    require("callback" not in lowered.as_text(), "it has a callback to the host")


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
