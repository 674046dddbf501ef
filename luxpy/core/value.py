"""Frozen dataclasses that are equal by value: the base of layers and losses.

JAX looks compiled code up by equality. So two values must be equal only if they compute the same thing, and should
be equal whenever they were built alike.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.equality import ComparedByContents, _is_hashable, key_of
from luxpy.core.errors import StructureError, naming
from luxpy.core.trees import describe

T = TypeVar("T")
V = TypeVar("V", bound="Value")


class FrozenDict(Mapping[str, T]):
    """A dict that keeps its order and cannot change."""

    def __init__(self, entries: Mapping[str, T]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> T:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


def _frozen(name: str, value: Any) -> Any:
    """Return a field's value in a form that cannot change."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, jax.Array | np.ndarray):
        raise StructureError(
            f"expects no array in a field, but `{name}` holds {describe(value)}. Return it from `init_params` if it "
            "should train, and from `init_state` if not. A small constant can be a float or a tuple."
        )
    if isinstance(value, tuple | list):
        entries = [_frozen(name, entry) for entry in value]
        return type(value)(*entries) if hasattr(value, "_make") else tuple(entries)
    if isinstance(value, dict | FrozenDict):
        return FrozenDict({key: _frozen(name, entry) for key, entry in value.items()})
    if isinstance(value, set):
        return frozenset(value)
    if not (callable(value) or isinstance(value, slice) or _is_hashable(value)):
        raise StructureError(
            f"expects fields that cannot change, but `{name}` holds {describe(value)}, which is not hashable. "
            "Use numbers, strings, tuples or a frozen dataclass."
        )
    return value


def _sealing(init: Callable[..., None]) -> Callable[..., None]:
    """Make the outermost `__init__` freeze the object once it returns."""

    @functools.wraps(init)
    def sealed(self: "Value", /, *args: Any, **kwargs: Any) -> None:
        with naming(type(self).__name__):
            init(self, *args, **kwargs)
            if type(self).__init__ is sealed:
                self._lux_seal(dict(vars(self)))

    return sealed


def rebuild(cls: type[V], fields: Mapping[str, Any]) -> V:
    """Make a value straight from fields that have already been through its constructor."""
    value = object.__new__(cls)
    with naming(cls.__name__):
        value._lux_seal(fields)
    return value


def _is_of_jax_numpy(value: Any) -> bool:
    return callable(value) and vars(jnp).get(getattr(value, "__name__", "")) is value


def _unpickle(cls: type[V], fields: dict[str, Any], by_name: list[str]) -> V:
    return rebuild(cls, fields | {field: getattr(jnp, fields[field]) for field in by_name})


def checked(check: Callable[..., Any], *, default: Any = dataclasses.MISSING, **options: Any) -> Any:
    """Declare a field whose value is replaced by `check(name=..., value=..., **options)` when the object is made.

    A field whose default is None may be None. A subclass that declares the field again keeps its check.
    """

    def run(name: str, value: Any) -> Any:
        return None if value is None and default is None else check(name=name, value=value, **options)

    return dataclasses.field(default=default, metadata={"check": run})


def _checks_of(cls: type) -> dict[str, Callable[[str, Any], Any]]:
    fields = (field for base in reversed(cls.__mro__) for field in vars(base).get("__dataclass_fields__", {}).values())
    return {field.name: field.metadata["check"] for field in fields if "check" in field.metadata}


def _checking(cls: Any, own: Callable[[Any], None] | None) -> Callable[[Any], None]:
    """Return the `__post_init__` of the first class that has checked fields. It runs the checks of its subclasses too.

    In `Value` itself they could be skipped, by a user's mixin whose `__post_init__` does not call `super()`.
    """

    def post_init(self: Any) -> None:
        for name, check in _checks_of(type(self)).items():
            setattr(self, name, check(name, getattr(self, name)))
        if own is None:
            super(cls, self).__post_init__()
        else:
            own(self)

    return post_init


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field, checked))
class _Dataclass(ComparedByContents):
    """Makes every subclass a dataclass, and a pytree without leaves."""

    def __init_subclass__(cls) -> None:
        adds_fields = any("ClassVar" not in str(hint) for hint in inspect.get_annotations(cls).values())
        dataclasses.dataclass(cls, init=adds_fields and "__init__" not in vars(cls), eq=False, repr=False, frozen=True)
        del cls.__setattr__, cls.__delattr__  # ours, below, let a constructor assign
        type.__setattr__(cls, "__init__", _sealing(cls.__init__))
        if _checks_of(cls) and not any(map(_checks_of, cls.__bases__)):
            type.__setattr__(cls, "__post_init__", _checking(cls, vars(cls).get("__post_init__")))
        jax.tree_util.register_static(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        self._lux_refuse_if_sealed(name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._lux_refuse_if_sealed(name)
        object.__delattr__(self, name)

    def _lux_refuse_if_sealed(self, name: str) -> None:
        if "_lux_hash" in vars(self):
            raise dataclasses.FrozenInstanceError(
                f"{type(self).__name__} is frozen, so `{name}` cannot change. Build another, or keep what changes "
                "in the state."
            )


class Value(_Dataclass):
    """A dataclass whose attributes may be set in `__init__` or `__post_init__`, and never afterwards.

    Users subclass it through `Layer` and `Loss`. So every name that luxpy keeps on it starts with `_lux_`, and all
    other names are theirs.
    """

    _lux_fields: ClassVar[dict[str, Any]]  # these three are each instance's own, but no fields
    _lux_key: ClassVar[Any]
    _lux_hash: ClassVar[int]

    def __init__(self) -> None:
        self.__post_init__()

    def __post_init__(self) -> None:
        """Override this, after `super()`, to check or convert fields."""

    def _lux_seal(self, fields: Mapping[str, Any]) -> None:
        # Every attribute counts, declared or not: one left out would let two different values share compiled code.
        frozen = {name: _frozen(name, value) for name, value in fields.items()}
        # A value that was pickled before its class gained a field has that field's default.
        defaults = {f.name: f.default for f in dataclasses.fields(self) if f.default is not dataclasses.MISSING}
        key = type(self), key_of(defaults | frozen)
        vars(self).update(frozen, _lux_fields=frozen, _lux_key=key, _lux_hash=hash(key))

    def _lux_replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The constructor's checks do not run."""
        return rebuild(type(self), {**self._lux_fields, **changes})

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        """Return the arguments to show in the repr, each with its keyword or None."""
        declared = {field.name: field for field in dataclasses.fields(self)}
        arguments: list[tuple[str | None, Any]] = []
        by_position = True
        for name, field in declared.items():
            value = getattr(self, name, field.default)
            shown = field.repr and key_of(value) != key_of(field.default)
            by_position = by_position and shown and not field.kw_only
            if shown:
                arguments.append((None if by_position else name, value))
        return arguments + [item for item in self._lux_fields.items() if item[0] not in declared and item[0][0] != "_"]

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Value) and self._lux_hash == other._lux_hash and self._lux_key == other._lux_key
        )

    def __hash__(self) -> int:
        return self._lux_hash

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A hash does not carry over to another process, and some of jax.numpy's functions do not pickle.
        names = {field: value.__name__ for field, value in self._lux_fields.items() if _is_of_jax_numpy(value)}
        return _unpickle, (type(self), {**self._lux_fields, **names}, list(names))

    def __repr__(self) -> str:
        return call_text(type(self).__name__, [(name, show(value)) for name, value in self._lux_arguments()])


def call_text(name: str, arguments: list[tuple[str | None, str]]) -> str:
    """Write a call on one line."""
    return f"{name}({', '.join(text if keyword is None else f'{keyword}={text}' for keyword, text in arguments)})"


def show(value: Any) -> str:
    """Write a field as a user would have typed it: functions and dtypes by name."""
    if isinstance(value, functools.partial):
        given = [(None, value.func), *((None, entry) for entry in value.args), *value.keywords.items()]
        return call_text("partial", [(name, show(entry)) for name, entry in given])
    if type(value) is tuple:
        shown = [*map(show, value[:3]), "...", show(value[-1])] if len(value) > 12 else map(show, value)
        return f"({', '.join(shown)}{',' * (len(value) == 1)})"
    if isinstance(value, np.dtype):
        return value.name
    if callable(value) and not isinstance(value, Value):
        return getattr(value, "__name__", repr(value))
    return repr(value)
