"""What the bodies of /v1/responses and /v1/messages take beyond the fields of their own protocols."""

from typing import Annotated

from pydantic import Field

from braid.server.errors import ApiError
from braid.server.fields import Screened
from braid.server.wire import Format, Int, Json, SamplingBody


class Extras(SamplingBody, Screened):
    """The fields that other engines add to every route."""

    priority: Int = 0
    thinking_token_budget: Annotated[Int, Field(ge=0)] | None = None

    def sampling(self) -> Json:
        """Returns the fields of `SamplingParams` that the body sets."""
        return super().sampling() | self.model_dump(include={"thinking_token_budget"}, exclude_none=True)


def with_format(sampling: Json, answer_format: Format | None) -> Json:
    """Returns the fields of `SamplingParams`, with those that enforce a format."""
    format_fields = {} if answer_format is None else answer_format.sampling()
    if format_fields.keys() & sampling.keys():
        raise ApiError(400, "give a format or structured_outputs, not both", "structured_outputs")
    return sampling | format_fields
