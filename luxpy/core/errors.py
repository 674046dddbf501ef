"""The error classes, and the helpers that complete their messages.

A check writes its message as "expects this, but got that. The fix." with no subject. The enclosing layer,
constructor or function adds its own name as the subject, so the same check can serve all of them.
"""

import contextlib
import difflib
import functools
import inspect
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class LuxError(Exception):
    """The base class of luxpy's errors. Each subclass also derives from a built-in error, such as `ValueError`.

    Attributes:
        path: The path of the layer that raised the error, such as `"branch.layer_2"`. It is `""` for the model itself,
            and None for an error outside any layer's call.

    Examples:
        >>> model = lux.Chain(lux.NoOp(), lux.Dense(3, 1))
        >>> try:
        ...     model(np.ones(2), *lux.setup(0, model))
        ... except lux.LuxError as error:
        ...     print(type(error).__name__, error.path)
        ShapeError layer_2
    """

    path: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduced(self, super().__reduce__())


class ShapeError(LuxError, ValueError):
    """An array has the wrong shape."""


class DTypeError(LuxError, TypeError):
    """An array has the wrong dtype, or JAX cannot store the requested dtype."""


class StructureError(LuxError, TypeError, ValueError):
    """Inputs, params, state or layers have the wrong structure, such as a missing entry or swapped arguments."""


class ArgumentError(LuxError, ValueError):
    """A setting, such as a size, a rate or a name, is not valid."""


class RangeError(LuxError, IndexError, ValueError):
    """An index, a label or a length is out of range."""


class DeviceError(LuxError, RuntimeError):
    """The requested device is not available."""


class CheckpointError(LuxError, OSError, ValueError):
    """A checkpoint cannot be read or written."""


class DivergenceError(LuxError, FloatingPointError):
    """A loss, a parameter, an entry of the state or a layer's output is NaN or infinite.

    An attribute is None if the function that raised the error does not set it.

    Attributes:
        step: The number of steps that were completed before the failing step.
        run: The train state before the failing step. Set by `fit`.
        best: The best train state so far. Set by `fit` with `patience`.
        history: The history up to the failing step. Set by `fit`.
        batches: The batches that were read from an iterable but not trained on. Set by `fit`.
        params: The params before the failing step.
    """

    step: int | None = None
    run: Any = None
    best: Any = None
    history: Any = None
    batches: Any = None
    params: Any = None


def attach(error: BaseException, **attributes: Any) -> None:
    """Set attributes on any error, and keep the error picklable even if the attributes are not."""
    vars(error).update(attributes)
    if not isinstance(error, LuxError):
        vars(error)["__reduce_ex__"] = lambda protocol: _reduced(error, type(error).__reduce_ex__(error, protocol))


def _reduced(error: BaseException, recipe: Any) -> tuple[Any, ...]:
    """Return the `__reduce__` tuple `recipe` with None in place of each attribute that cannot be pickled.

    A train state is such an attribute, because an optax optimizer is made of local functions.
    """
    make, arguments, *state = recipe
    attributes = dict(state[0]) if state and state[0] else {}
    attributes.pop("__reduce_ex__", None)
    if isinstance(error, OSError):
        attributes["errno"] = error.errno
    return make, arguments, {name: value if _can_pickle(value) else None for name, value in attributes.items()}


def _can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:  # pickle raises errors of many kinds
        return False
    return True


def lacks_subject(error: BaseException) -> bool:
    """Return whether a message starts with "expects", and so still needs the name of a layer or function."""
    return str(error).startswith("expects ")


class naming:
    """A context manager and decorator that puts `subject` in front of a `LuxError` message that has no subject."""

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, LuxError) and lacks_subject(error):
            error.args = (f"{self._subject} {error}",)

    def __call__(self, f: F) -> F:
        @functools.wraps(f)
        def named(*args: Any, **kwargs: Any) -> Any:
            with self:  # `contextlib.contextmanager` would add a tenth to the cost of a small compiled call
                return f(*args, **kwargs)

        return cast(F, named)


def warn(message: str) -> None:
    """Issue a warning that points at the innermost line of the user's code, outside luxpy and JAX."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("luxpy", "jax", "contextlib"):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def suggestion(word: object, known: Iterable[object]) -> str:
    """Return " Did you mean ...?" if a name in `known` is close to `word`, and otherwise an empty string."""
    close = difflib.get_close_matches(str(word), [str(name) for name in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import of an optional package into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ImportError(
            f"{feature} needs {package}, from luxpy's [{extra}] extra. "
            f'Run `pip install ".[{extra}]"` in luxpy\'s folder, or `pip install {package}`.',
            name=package,
        ) from error
