"""What becomes of each field of a body: it is honoured, harmless, refused by name, or unknown."""

from collections.abc import Callable, Mapping, Set
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import AliasChoices, ModelWrapValidatorHandler, model_validator
from pydantic.fields import FieldInfo

from braid.server.errors import ApiError
from braid.server.request_log import current_entry
from braid.server.wire import Body


class Refusal(NamedTuple):
    """Why a field cannot be honoured, and the values with which it asks for nothing and is let through."""

    reason: str
    neutral: tuple[object, ...] = ()  # besides null
    is_neutral: Callable[[object], bool] | None = None  # where there are too many to list

    def lets_through(self, value: object) -> bool:
        return value is None or value in self.neutral or (self.is_neutral is not None and self.is_neutral(value))


class Screened(Body):
    """A body, or an object in one, that accounts for every field that it is given.

    The fields that it declares are honoured. `harmless` and `refused` name the other known ones, and each class adds
    to those of its bases. The rest are ignored, and noted for the log.
    """

    harmless: ClassVar[Set[str]] = frozenset()  # fields that cannot change the result
    refused: ClassVar[Mapping[str, Refusal]] = {}
    known: ClassVar[Set[str]] = frozenset()  # the names of all three kinds
    place: ClassVar[str] = ""  # what errors and the log put before a field's name, such as "messages[]."

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        harmless: set[str] = set()
        refused: dict[str, Refusal] = {}
        for base in reversed(cls.__mro__):
            harmless |= vars(base).get("harmless", set())
            refused |= vars(base).get("refused", {})
        honoured = {spelling for name, field in cls.model_fields.items() for spelling in _names_of(name, field)}
        cls.harmless = harmless - honoured
        cls.refused = {name: refusal for name, refusal in refused.items() if name not in honoured}
        cls.known = honoured | harmless | refused.keys()

    @model_validator(mode="wrap")
    @classmethod
    def _screen(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Refuses before the fields are checked, since a refused one may stand in the place of a required one."""
        if not isinstance(given, dict):
            return validate(given)
        for name, refusal in cls.refused.items():
            if not refusal.lets_through(given.get(name)):
                raise ApiError(400, f"{cls.place}{name} is not supported: {refusal.reason}", cls.place + name)
        body = validate(given)
        if not given.keys() <= cls.known:
            unknown = (name for name, value in given.items() if name not in cls.known and value is not None)
            current_entry().note_unknown(cls.place + name for name in unknown)
        return body


def _names_of(name: str, field: FieldInfo) -> list[str]:
    """Returns the names under which a client may give a field."""
    if isinstance(field.validation_alias, AliasChoices):
        return [str(choice) for choice in field.validation_alias.choices]
    return [field.alias or name]


def note_ignored(*names: str) -> None:
    """Notes for the log that the request's fields, tools or content of these names have no effect."""
    current_entry().note_ignored(*names)
