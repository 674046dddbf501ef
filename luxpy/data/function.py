"""A function `data(key, step)` or `data(key, step, run)` as the data of `fit`."""

import collections
import dataclasses
import gc
import itertools
import pickle
import random
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.forms import Form, flatten
from luxpy.backend.programs import Program, differs, is_same, run_program, snapshot, tracing_afresh
from luxpy.backend.signatures import accepts, asks_for
from luxpy.core.errors import StructureError
from luxpy.core.inputs import as_host_tree
from luxpy.core.trees import Tree
from luxpy.core.value import show
from luxpy.data.batch import is_pytree, kept
from luxpy.data.checksums import checksum_of_program
from luxpy.data.iterable import IterableSource
from luxpy.data.placement import Placement, placed
from luxpy.data.protocol import MAX_STEPS, Chunk, Description, Feed, Part, Source

_MOST_OBJECTS = 2000  # how many of the objects that a function refers to are searched for random generators


def key_of_step(key: jax.Array, step: Any) -> jax.Array:
    """Return the key that a data function gets at a step."""
    return jax.random.fold_in(key, step)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Drawn(Feed):
    """A traced data function `draw(key, step, run)`, which makes the batch within each step."""

    draw: Program
    key: jax.Array
    takes_run: bool = dataclasses.field(metadata={"static": True})

    def pick(self, form: int, index: Any, run: list[Any]) -> list[Any]:
        step = run[-1]  # `step` is the last leaf of a train state
        batch = self.draw(key_of_step(self.key, step), step, run if self.takes_run else None)
        return jax.tree.leaves(batch)


class FunctionSource(Source):
    """The source for a data function, which is compiled into the step.

    A trace would repeat the numbers that a generator of NumPy or Python gave while it was made. So a function that may
    draw such numbers is not compiled, but called on the host for each step.
    """

    def __init__(self, function: Any, key: jax.Array, placement: Placement) -> None:
        self._takes_run = asks_for(function, "run", after=2)
        if not accepts(function, 2, *(["run"] if self._takes_run else [])):
            raise StructureError(
                f"expects a data function `data(key, step)` or `data(key, step, run)`, but got {show(function)}, which "
                "takes other arguments. Name a third parameter `run`, and bind all further parameters with "
                "functools.partial."
            )
        self._function = placement.put(function) if is_pytree(function) else function
        self._key = key
        self._placement = placement
        self._arguments: Form | None = None
        self._feed: Drawn | None = None
        self._is_current = False  # whether the feed is sure to compute what the function computes now
        self._is_repeatable = True  # whether the function has given no sign of drawing its own random numbers
        self._is_compiled = True
        self._on_host: IterableSource | None = None
        self._kept: list[Tree] | None = None

    def take(self, step: int, most: int, most_epochs: int) -> Chunk:
        if self._on_host is None:
            feed = self._traced()
            if self._is_compiled:
                return Chunk([Part(feed, (self._form,), 0, min(most, MAX_STEPS))])
            self._on_host = IterableSource(self._calls_from(step), self._placement)
        return self._on_host.take(step, most, most_epochs)

    def validation_batches(self, run: Tree) -> list[Tree]:
        """Return one batch, from the same key and step at every evaluation."""
        step = jnp.zeros((), jnp.int32)
        if self._takes_run:
            self.follow(run)
            feed = self._traced()
            return [run_program(feed.draw, jax.tree.leaves((feed.key, self._placement.put(step), run)))]
        if self._kept is None:
            with tracing_afresh():
                self._kept = kept([self._draw(self._key, step, None)], self._placement)
        return self._kept

    def describe(self, run: Any) -> Description:
        form = self._batch_form(run)
        checksums = {"trace": checksum_of_program(self._traced().draw)} if self._is_repeatable else {}
        return Description(form, {"kind": "function"}, checksums)

    def follow(self, run: Any) -> None:
        _, arguments = flatten((self._key, run.step, run if self._takes_run else None))
        if arguments != self._arguments:
            self._arguments = arguments
            self._feed = None

    def refresh(self) -> None:
        self._is_current = False
        self._kept = None

    def _batch_form(self, run: Any) -> Form:
        self.follow(run)
        self._traced()
        return self._form

    def _draw(self, key: jax.Array, step: jax.Array, run: Any) -> Tree:
        batch = self._function(key, step) if run is None else self._function(key, step, run=run)
        return as_host_tree(batch)

    def _calls_from(self, first_step: int) -> Iterator[Tree]:
        for step in itertools.count(first_step):
            with tracing_afresh():
                batch = self._draw(key_of_step(self._key, step), jnp.int32(step), None)
            yield batch

    def _traced(self) -> Drawn:
        """Return the feed. The function is traced first if it has not been, or if a callback has run since."""
        if self._feed is None or not self._is_current:
            draw = self._first_trace() if self._feed is None else self._trace()
            if self._feed is None or not is_same(draw, self._feed.draw):
                self._feed = Drawn(placed(draw, self._placement), self._placement.put(self._key), self._takes_run)
                _, self._form = flatten(draw.code.outputs)
            self._is_current = True
        return self._feed

    def _trace(self) -> Program:
        assert self._arguments is not None
        return snapshot(self._draw, *self._arguments.example())

    def _first_trace(self) -> Program:
        """Trace the function, and find out whether it draws its own random numbers.

        It does if tracing advances a generator, or if a second trace differs. Either sign alone misses some functions.
        """
        generators = _generators_of(self._function)
        states = _states_of(generators)
        draw = self._trace()
        self._is_repeatable = states == _states_of(generators) and not differs(draw, self._trace())
        if self._takes_run and not self._is_repeatable:
            raise StructureError(
                "expects a data function with a `run` parameter to take all its random numbers from `key`, but it "
                "also draws with NumPy's or Python's generator. fit compiles such a function, so every step would get "
                "the same draws. Use jax.random with `key` instead."
            )
        # A batch that depends on no argument is either constant or drawn in another way, and no trace tells which.
        self._is_compiled = self._takes_run or (self._is_repeatable and any(draw.reads()))
        return draw


def _states_of(generators: list[Any]) -> bytes:
    """Return the states of these generators, and of the global generators of NumPy and Python."""
    return pickle.dumps((generators, np.random.get_state(), random.getstate()))


def _generators_of(function: Any) -> list[Any]:
    """Return the random generators among the nearest objects that a function refers to."""
    waiting = collections.deque([function])
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if id(value) in seen or isinstance(value, type | types.ModuleType):
            continue
        seen[id(value)] = value
        if isinstance(value, types.FunctionType):  # of its globals, it refers only to those that it names
            named = [value.__globals__.get(name) for name in value.__code__.co_names]
            waiting.extend([*named, value.__closure__, value.__defaults__, value.__kwdefaults__])
        else:
            waiting.extend(gc.get_referents(value)[:_MOST_OBJECTS])
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return [value for value in seen.values() if isinstance(value, kinds) and not isinstance(value, random.SystemRandom)]
