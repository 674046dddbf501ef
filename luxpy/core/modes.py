"""Train and test mode."""

import dataclasses
from collections.abc import Mapping

import jax

from luxpy.core.errors import StructureError
from luxpy.core.trees import Tree, describe


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Mode:
    """An entry of the state that tells a layer whether it is in train mode or in test mode.

    A `Mode` is a pytree without leaves, so `if state["mode"].training:` is a plain Python test under `jax.jit` too.
    Return a `Mode` from `init_state` in a layer that behaves differently in training. `testmode` and `trainmode` switch
    every `Mode` in a state.

    Args:
        training: True for train mode, and False for test mode.

    Examples:
        >>> state = {"mode": lux.Mode()}
        >>> state["mode"].training, lux.testmode(state)["mode"].training
        (True, False)
    """

    training: bool = True


def testmode(state: Tree) -> Tree:
    """Put every layer in test mode, in which dropout is off and norms use their running statistics.

    Args:
        state: A model's state. It is not modified.

    Returns:
        A copy of the state in which every `Mode` has `training=False`.

    Examples:
        >>> model = lux.Dropout(0.5)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.ones(3), params, lux.testmode(state))
        >>> y.tolist()
        [1.0, 1.0, 1.0]
    """
    return _with_mode(state, Mode(training=False), "testmode")


def trainmode(state: Tree) -> Tree:
    """Put every layer in train mode, the mode in which `setup` returns the state.

    Args:
        state: A model's state. It is not modified.

    Returns:
        A copy of the state in which every `Mode` has `training=True`.

    Examples:
        >>> params, state = lux.setup(0, lux.Dropout(0.5))
        >>> state = lux.testmode(state)
        >>> lux.trainmode(state)["mode"]
        Mode(training=True)
    """
    return _with_mode(state, Mode(training=True), "trainmode")


vars(testmode)["__test__"] = False  # otherwise pytest collects it as a test wherever it is imported


def _with_mode(state: Tree, mode: Mode, name: str) -> Tree:
    if state is None or (callable(state) and not isinstance(state, Mapping)):
        raise StructureError(
            f"{name} expects a state, but got {describe(state)}. The mode is stored in the state, not in the model, "
            f"so write `state = lux.{name}(state)`."
        )
    return jax.tree.map(
        lambda node: mode if isinstance(node, Mode) else node, state, is_leaf=lambda node: isinstance(node, Mode)
    )
