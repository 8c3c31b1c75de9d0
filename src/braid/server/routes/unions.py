"""Unions of objects that their "type" tells apart, and that have a member for types that nobody has listed."""

from typing import Annotated, Any, get_args

from pydantic import ConfigDict, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from braid.server.wire import Body, Json

_MAX_TYPE_CHARACTERS = 100


class Other(Body):
    """An object of a type that has no class of its own. It keeps all of its fields."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[str, Field(max_length=_MAX_TYPE_CHARACTERS)]

    def fields(self) -> Json:
        """Returns all the fields but the type."""
        return dict(self.model_extra or {})


class ByType:
    """The annotation that makes a union choose its member by "type". The last member takes what no other does."""

    def __init__(self, default: str | None = None) -> None:
        """`default` is the type of an object that names none."""
        self._default = default

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = get_args(union)
        tags = {name: member.__name__ for member in members for name in types_of(member)}

        def tag_of(given: Any) -> str:
            name = given.get("type") if isinstance(given, dict) else getattr(given, "type", None)
            return str(tags.get(str(name or self._default), members[-1].__name__))

        # An error's path leaves out a tag that is spelled like a class, since it is no field.
        choices = {member.__name__: handler.generate_schema(member) for member in members}
        return core_schema.tagged_union_schema(choices, tag_of)


def types_of(member: type[Body]) -> tuple[str, ...]:
    """Returns the values that a class lists for its "type"."""
    return get_args(member.model_fields["type"].annotation)
