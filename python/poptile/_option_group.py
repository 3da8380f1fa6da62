"""What `Options` and its groups share: read-back values, freezing and checks of arguments."""

import copy
import enum
import operator
from typing import TYPE_CHECKING, Any, NoReturn, Self, SupportsIndex, TypeVar

from poptile._errors import Error, suggestion

_Enum = TypeVar("_Enum", bound=enum.Enum)
_LARGEST_COUNT = 2**32 - 1


class OptionGroup:
    """A set of values that only its setters change, until it is frozen.

    A value is a snake-case class attribute that holds its default; a setter shadows it in the
    instance. A group within a group is an instance attribute.
    """

    _is_frozen = False

    def toDict(self) -> dict[str, Any]:
        """A copy of every value by its snake-case name, with those of the groups within."""
        names = (name for name in dir(type(self)) if name.islower() and not name.startswith("_"))
        values = {name: getattr(self, name) for name in names}
        values = {name: copy.deepcopy(v) for name, v in values.items() if not callable(v)}
        for group in self._groups():
            values.update(group.toDict())
        return values

    def clone(self) -> Self:
        """A copy that is not frozen."""
        twin = copy.copy(self)
        vars(twin).pop("_is_frozen", None)
        for name, value in vars(self).items():
            if isinstance(value, OptionGroup):
                vars(twin)[name] = value.clone()
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # Setters replace values and never change them in place, so values may be shared.
        return self.clone()

    def __setattr__(self, name: str, value: object) -> None:
        self._ensure_not_frozen()
        if not hasattr(type(self), name):
            # A subclass may keep state of its own.
            if type(self).__module__.startswith("poptile."):
                raise self._lack_of(name)
            return super().__setattr__(name, value)
        raise AttributeError(f"`{name}` cannot be assigned to; call its setter")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise self._lack_of(name)

    def _lack_of(self, name: str) -> AttributeError:
        public = (known for known in dir(self) if not known.startswith("_"))
        nearest = "" if name.startswith("_") else suggestion(name, public)
        return AttributeError(f"{type(self).__name__} has no option `{name}`{nearest}")

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self.toDict().items())
        return f"{type(self).__name__}({values})"

    def _set(self, **values: object) -> Self:
        self._ensure_not_frozen()
        vars(self).update(values)
        return self

    def _freeze(self) -> None:
        vars(self)["_is_frozen"] = True
        for group in self._groups():
            group._freeze()

    def _ensure_not_frozen(self) -> None:
        if self._is_frozen:
            raise AttributeError(
                "Can't modify frozen Options: they were given to a model or a DataLoader. "
                "Options.clone() gives a copy that can be changed"
            )

    def _groups(self) -> list["OptionGroup"]:
        # A value may be an `OptionGroup` too, but it has a default in the class.
        own = (value for name, value in vars(self).items() if not hasattr(type(self), name))
        return [value for value in own if isinstance(value, OptionGroup)]


def checked_integer(name: str, value: object, least: int = 1, most: int = _LARGEST_COUNT) -> int:
    """`value` as an int within the bounds. `name` is what an error calls it."""
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        number = operator.index(value)
        if least <= number <= most:
            return number
    raise Error(f"{name} must be an integer from {least} to {most}, but is {value!r}")


def checked_proportion(name: str, value: object) -> float:
    """`value` as a float from 0 to 1."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1:
        return float(value)
    raise Error(f"{name} must be a number from 0 to 1, but is {value!r}")


def checked_flag(name: str, value: object) -> bool:
    """`value` as a bool. A string such as "false" is refused, since it would count as true."""
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    raise Error(f"{name} must be True or False, but is {value!r}")


def checked_member(name: str, value: object, kind: type[_Enum]) -> _Enum:
    """`value`, which must be a member of the enum `kind`."""
    if isinstance(value, kind):
        return value
    members = ", ".join(f"{kind.__name__}.{member.name}" for member in kind)
    raise Error(f"{name} must be one of {members}, but is {value!r}")
