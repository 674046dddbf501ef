"""The implementation of `FlaxLayer` for linen modules."""

import dataclasses
import functools
import re
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax.linen import Module
from jax.typing import DTypeLike

from luxpy.backend.equality import key_of
from luxpy.core.dtypes import cast
from luxpy.core.errors import StructureError, naming
from luxpy.core.inputs import as_input
from luxpy.core.modes import Mode
from luxpy.core.trees import Tree
from luxpy.core.value import Value
from luxpy.interop.bridge import FLAGS, Call, Snapshot, arguments_of, cast_state, keeping_dtypes, run

_NO_MODE = (
    "expects the module to follow test mode, but it still {}. Give its `__call__` a `train` argument, "
    "or pass the mode yourself with `call=lambda module, x, training: ...`."
)


class _Held:
    """Holds a module and compares it by its fields. Flax cannot hash a module with a list field, like Sequential."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and _contents(self.module) == _contents(other.module)

    def __hash__(self) -> int:
        return hash(type(self.module).__qualname__)


def _contents(module: Module) -> Any:
    """Return a value that is equal for modules that compute the same function."""
    # Module objects are numbered, because one object in two places shares its weights and two equal objects do not.
    numbers: dict[int, int] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Module):
            number = numbers.setdefault(id(value), len(numbers))
            names = [field.name for field in dataclasses.fields(value) if field.init and field.name != "parent"]
            return type(value), number, [describe(getattr(value, name)) for name in names]
        if isinstance(value, list | tuple):
            return [describe(entry) for entry in value]
        return value

    return key_of(describe(module))


def _zeros_for_shape(leaf: Any) -> Any:
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


class Linen(Value):
    """Runs a linen module with luxpy's params and state."""

    @naming("FlaxLayer")
    def __init__(self, module: Module, example: Any, call: Call | None) -> None:
        if module.scope is not None:
            raise StructureError(
                "expects an unbound module, but got a bound module. Call `module, variables = module.unbind()`, wrap "
                "that module, and use its variables in place of the arrays from lux.setup."
            )
        if example is None:
            raise StructureError(
                "expects an example input for a linen module, but got none. Pass `example_input`, from which Flax "
                "infers the shapes of the weights."
            )
        example = jax.tree.map(_zeros_for_shape, example)
        self.held = _Held(module)
        self.example = Snapshot(as_input(example))
        self.call = call
        self.kind = type(module)
        self.flag_fields = tuple(field.name for field in dataclasses.fields(module) if field.name in FLAGS)
        self.has_mode = call is not None or bool(self.flag_fields or FLAGS.keys() & arguments_of(module).keys())
        self.streams = {"train": self._find_streams(training=True), "test": self._find_streams(training=False)}

    def _bound(self, training: bool) -> tuple[Module, Any]:
        """Return the module with its mode fields set, and the `method` to pass to its `init` or `apply`."""
        module = self.held.module
        if self.call is not None:
            return module, lambda module, x, call=self.call: call(module, x, training)
        if self.flag_fields:
            flags: dict[str, Any] = {name: training == FLAGS[name] for name in self.flag_fields}
            module = module.clone(**flags)
        return module, lambda module, x: run(module, x, training, skip=self.flag_fields)

    def _variables(self, key: jax.Array) -> dict[str, Tree]:
        """Initialize the module on the example input, and return its collections as plain dicts."""
        module, method = self._bound(training=True)
        # Flax uses "params" for a missing stream. But a lifted transform passes on only the streams that it names, so
        # "dropout" is given too.
        rngs = {"params": key, "dropout": jax.random.fold_in(key, 1)}
        variables = module.init(rngs, self.example.tree(key), method=method)
        variables = flax.core.unfreeze(flax.core.meta.unbox(variables))
        return {name: tree for name, tree in variables.items() if name == "params" or not _is_output(name, tree)}

    def _find_streams(self, *, training: bool) -> tuple[str, ...]:
        """Find the random streams that a call uses, by tracing it and adding each stream that Flax reports missing."""
        module, method = self._bound(training)

        def attempt(streams: tuple[str, ...]) -> None:
            key = jax.random.key(0)
            rngs = dict.fromkeys(streams, key)
            module.apply(self._variables(key), self.example.tree(key), method=method, rngs=rngs, mutable=True)

        streams: tuple[str, ...] = ()
        while True:
            try:
                jax.eval_shape(functools.partial(attempt, streams))
            except flax.errors.InvalidRngError as error:
                missing = re.search(r'needs PRNG for "(.*?)"', str(error))
                if missing is None or missing[1] in streams:
                    raise
                streams += (missing[1],)
            else:
                return streams

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        params = _initial(self, key, True).get("params", {})
        return cast(params, dtype)

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        own_key, key = jax.random.split(key)
        random = {"key": own_key} if any(self.streams.values()) else {}
        return {"mode": Mode(), **random, **cast_state(_initial(self, key, False), dtype)}

    def apply(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        training = state["mode"].training
        module, method = self._bound(training)
        collections = {name: tree for name, tree in state.items() if name not in ("mode", "key")}
        rngs = {}
        streams = self.streams["train" if training else "test"]
        if streams:
            if "dropout" in streams and not (training or self.has_mode):
                raise StructureError(_NO_MODE.format("draws from the dropout stream"))
            key, *keys = jax.random.split(state["key"], 1 + len(streams))
            rngs = dict(zip(streams, keys, strict=True))
            state = {**state, "key": key}
        mutable = [name for name in collections if training or name != "batch_stats"]
        try:
            y, new = module.apply({"params": params, **collections}, x, method=method, rngs=rngs, mutable=mutable)
        except flax.errors.ModifyScopeVariableError as error:
            if training or "batch_stats" not in str(error):
                raise
            raise StructureError(_NO_MODE.format("updates its batch_stats")) from error
        new = flax.core.unfreeze(new)
        updated = {name: keeping_dtypes(new[name], state[name]) for name in mutable}
        return y, {**state, **updated}


@functools.partial(jax.jit, static_argnums=2)
def _initial(bridge: Linen, key: jax.Array, params: bool) -> dict[str, Tree]:
    """Return the initial `params` collection if `params` is true, and otherwise the other initial collections.

    This is compiled so that XLA removes the forward pass over the example input, whose output is not needed.
    """
    return {name: tree for name, tree in bridge._variables(key).items() if (name == "params") == params}


def _is_output(name: str, collection: Tree) -> bool:
    """Tell whether a collection comes from `sow` or `perturb`.

    Neither can be part of the state: `sow` appends to a tuple at each call, and `perturb` has the example's batch size.
    """
    entries = flax.traverse_util.flatten_dict(collection).values()
    return name == "perturbations" or all(type(entry) is tuple and len(entry) == 1 for entry in entries)
