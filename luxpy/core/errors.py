"""The errors, and how each learns who raised it.

A check words its message as "expects this, but got that. The fix." and leaves the subject out. The layer,
constructor or function around it puts its own name in front, so one check serves them all.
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
    """The base of every error that luxpy raises.

    Attributes:
        path: Where in the model it was raised, such as `"branch.layer_2"`: `""` for the model itself, and None
            outside any layer's call.
    """

    path: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduced(self, super().__reduce__())


class ShapeError(LuxError, ValueError):
    """An array has the wrong shape."""


class DTypeError(LuxError, TypeError):
    """An array has the wrong dtype, or JAX cannot hold the dtype asked for."""


class StructureError(LuxError, TypeError, ValueError):
    """Inputs, params, state or layers are put together wrongly."""


class ArgumentError(LuxError, ValueError):
    """A setting, such as a size, a rate or a name, is not valid."""


class RangeError(LuxError, IndexError, ValueError):
    """An index, a label or a length is out of range."""


class DeviceError(LuxError, RuntimeError):
    """The device asked for is not there."""


class CheckpointError(LuxError, OSError, ValueError):
    """A checkpoint cannot be read or written."""


class DivergenceError(LuxError, FloatingPointError):
    """A loss, a parameter, an entry of the state or a layer's output is not finite.

    Attributes:
        step: The number of steps taken before the one that failed.
        run: From `fit`, the train state before that step.
        best: From `fit` with `patience`, the best run so far.
        history: From `fit`, the history up to that step.
        batches: From `fit`, the batches that were read from an iterable but not trained on.
        params: The params before that step.
    """

    step: int | None = None
    run: Any = None
    best: Any = None
    history: Any = None
    batches: Any = None
    params: Any = None


def attach(error: BaseException, **attributes: Any) -> None:
    """Put results on any error, without losing its ability to be pickled."""
    vars(error).update(attributes)
    if not isinstance(error, LuxError):
        vars(error)["__reduce_ex__"] = lambda protocol: _reduced(error, type(error).__reduce_ex__(error, protocol))


def _reduced(error: BaseException, recipe: Any) -> tuple[Any, ...]:
    """Return pickle's recipe for an error, with None for each attribute that cannot be pickled.

    A run is one of those, since an optax optimizer is made of local functions.
    """
    make, arguments, *state = recipe
    attributes = {name: value for name, value in dict(*filter(None, state[:1])).items() if name != "__reduce_ex__"}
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
    """Tell whether a message still waits for the name of who raised it."""
    return str(error).startswith("expects ")


class naming:
    """Puts `subject` in front of any message raised inside that has none. It is a context and a decorator."""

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
            with self:  # a generator's context would add a tenth to the cost of a small compiled call
                return f(*args, **kwargs)

        return cast(F, named)


def warn(message: str) -> None:
    """Warn, and point at the innermost line that is the user's own."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("luxpy", "jax", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def suggestion(word: object, known: Iterable[object]) -> str:
    """Return " Did you mean ...?" if one of `known` is close to `word`, else nothing."""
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
