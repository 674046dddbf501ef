"""What happens around every call of a layer: its trees are checked, and its errors learn its path.

Each call in progress has a `Frame`. All this is Python that runs while JAX traces, so compiled code holds none of it.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax

from luxpy.core.checks.trees import check_trees
from luxpy.core.display import label
from luxpy.core.dtypes import full_precision
from luxpy.core.errors import LuxError, ShapeError, StructureError, lacks_subject, warn
from luxpy.core.inputs import as_input
from luxpy.core.node import Node
from luxpy.core.trees import Path, Tree, describe, dotted, same_leaves, subtree
from luxpy.core.vector import as_tree

F = TypeVar("F", bound=Callable[..., Any])
Call: TypeAlias = Callable[[Any, Tree, Tree], tuple[Any, Tree]]
Interceptor: TypeAlias = Callable[["Frame", Call], tuple[Any, Tree]]


class Origin(NamedTuple):
    """The innermost call that made an output. The calls around it only passed the output on."""

    layer: Node
    x: Any
    params: Tree
    state: Tree


@dataclasses.dataclass
class Frame:
    """One call of a layer."""

    layer: Node
    x: Any
    params: Tree
    state: Tree
    parent: "Frame | None"
    y: Any = None
    origin: Origin | None = None
    last_child: "Frame | None" = None
    outdated: dict[int, Tree] = dataclasses.field(default_factory=dict)  # by id, states that children have changed

    @property
    def path(self) -> Path:
        """The layer's place in the model's params and state."""
        if self.parent is None:
            return ()
        parent = self.parent
        places = [path for path, child in parent.layer._lux_children.items() if child is self.layer]
        # One layer object may stand in several places. The trees that it was given tell them apart.
        exact = (
            path
            for path in places
            if subtree(parent.params, path) is self.params or subtree(parent.state, path) is self.state
        )
        return parent.path + next(exact, places[0] if places else ())

    def producer(self) -> "Frame | None":
        """Return the call that gave this one its input, if it is the one before."""
        if self.parent is None:
            return None
        before = self.parent.last_child
        if before is not None and before.y is self.x:
            return before
        return self.parent.producer() if self.parent.x is self.x else None


_frame: ContextVar[Frame | None] = ContextVar("frame", default=None)
_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Hand every layer call inside to `interceptor(frame, call)`, which runs it as `call(x, params, state)`.

    An interceptor that is already at work stays around this one. A function that JAX has already traced and cached
    makes no layer calls, so it is not seen.
    """
    outer = _interceptor.get()

    def within_outer(frame: Frame, call: Call) -> tuple[Any, Tree]:
        def inner(x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
            frame.x, frame.params, frame.state = x, params, state
            return interceptor(frame, call)

        return outer(frame, inner) if outer else interceptor(frame, call)

    token = _interceptor.set(within_outer)
    try:
        yield
    finally:
        _interceptor.reset(token)


def is_watched() -> bool:
    """Tell whether a tool wants to see every layer's call, so that no short cut may leave one out."""
    return _interceptor.get() is not None


def origin_of(y: Any) -> Origin | None:
    """Within a layer's call, return what made `y`, if that is the output of the child that was called last."""
    frame = _frame.get()
    return None if frame is None else _origin_within(frame, y)


def _origin_within(frame: Frame, y: Any) -> Origin | None:
    child = frame.last_child
    return child.origin if child is not None and child.y is y else None


def unguarded(method: Any) -> Any:
    """Return a method as its class wrote it."""
    return getattr(method, "_unguarded", method)


def guarded(method: F) -> F:
    """Wrap a layer's `method(self, x, params, state) -> (y, state)`. Subclassing `Layer` does it for `__call__`."""
    body = unguarded(method)

    @functools.wraps(body)
    def guard(layer: Node, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(type(layer), body.__name__, guard) is not guard:  # reached through super()
            return body(layer, *args, **kwargs)
        x, params, state, *rest = args if len(args) >= 3 else _bind(body, layer, args, kwargs)
        frame = Frame(layer, x, as_tree(params), state, _frame.get())
        token = _frame.set(frame)
        try:
            result = _run(frame, lambda *trees: body(layer, *trees, *rest, **kwargs))
        except Exception as error:
            _locate(error, frame)
            raise
        finally:
            _frame.reset(token)
        _warn_if_state_is_lost(frame, result[1])
        if frame.parent is not None:
            frame.y, frame.parent.last_child = result[0], frame
            frame.origin = _origin_within(frame, frame.y) or Origin(layer, frame.x, frame.params, state)
            if not same_leaves(state, result[1]):
                frame.parent.outdated[id(state)] = state
        frame.last_child = None  # or parent and child would keep each other's arrays alive
        return result

    vars(guard)["_unguarded"] = body
    return cast(F, guard)


def _bind(body: Callable[..., Any], layer: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Complete the input, params and state with those of them that came by keyword."""
    names = list(inspect.signature(body).parameters)[1 + len(args) : 4]
    if len(args) + sum(name in kwargs for name in names) < 3:
        raise StructureError(
            f"{label(layer)} expects three arguments, but got {len(args) + len(kwargs)}. Call it as "
            "`y, state = layer(x, params, state)`, with the trees from `params, state = lux.setup(0, layer)`."
        )
    return (*args, *(kwargs.pop(name) for name in names))


def _run(frame: Frame, call: Call) -> tuple[Any, Tree]:
    if frame.parent is None:
        frame.x = as_input(frame.x)
    check_trees(frame.layer, frame.params, frame.state)
    interceptor = _interceptor.get()
    try:
        with full_precision(), jax.named_scope(type(frame.layer).__name__):
            result = interceptor(frame, call) if interceptor else call(frame.x, frame.params, frame.state)
    except RecursionError:
        if frame.parent is not None or frame.layer._lux_depth == 1:
            raise
        raise StructureError(
            f"expects to be traced within Python's recursion limit, but its {frame.layer._lux_depth} levels of layers "
            "pass it. Nest fewer layers that hold a JAX transform, such as Remat and Recurrence."
        ) from None
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise StructureError(
            f"expects its call to return the output and the state, a dict, but got {describe(result)}. "
            "End it with `return y, state`."
        )
    return result


def _warn_if_state_is_lost(frame: Frame, new_state: Tree) -> None:
    for path, child in frame.layer._lux_children.items() if frame.outdated else ():
        if id(subtree(new_state, path)) in frame.outdated:
            warn(
                f"{subject(frame.layer, frame.path)} returns the old state of {subject(child, frame.path + path)}, "
                "whose random draws will then repeat and whose statistics will not move. Return its new state."
            )


def subject(layer: Node, path: Path) -> str:
    """Name a layer as messages do: `branch.layer_2 = Dense(8, 8)`."""
    return f"{dotted(path)} = {label(layer)}" if path else label(layer)


def _locate(error: Exception, frame: Frame) -> None:
    """Write the path of the innermost layer into an error. Errors that are not ours get it as a note."""
    if vars(error).setdefault("_located", False):
        return
    vars(error)["_located"] = True
    layer, below = vars(error).pop("_culprit", (frame.layer, ()))
    path = frame.path + below
    if not isinstance(error, LuxError):
        error.add_note(f"Raised in {subject(layer, path)}, whose input is {describe(frame.x)}.")
        return
    message = f"{subject(layer, path)}{' ' if lacks_subject(error) else ': '}{error}"
    before = frame.producer()
    if isinstance(error, ShapeError) and before is not None and (shape := getattr(before.y, "shape", ())):
        gives = shape[-1] if vars(error).get("_is_about_features") else f"shape {shape}"
        message += f"\nThe layer before it, {subject(before.layer, before.path)}, gives {gives}."
    error.path, error.args = dotted(path), (message,)
