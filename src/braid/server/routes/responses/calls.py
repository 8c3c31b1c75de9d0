"""A call as the output item that its kind of tool has."""

from pydantic import Field, ValidationError

from braid.server.routes.blocks import Block
from braid.server.routes.parts import custom_input
from braid.server.routes.responses.tools import Address
from braid.server.wire import Body, Int, Json, new_id


class _LocalShellAction(Body):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: Int | None = None


class _ShellAction(Body):
    commands: list[str]
    timeout_ms: Int | None = None
    max_output_length: Int | None = None


class _Operation(Body):
    type: str = Field(pattern="^(create|update|delete)_file$")
    path: str
    diff: str = ""


def function_item(address: Address) -> Json:
    """Returns the item for a call of a function, before its arguments."""
    return {"type": "function_call", "id": new_id("fc_"), **_called(address), "arguments": ""}


def finished_item(address: Address, block: Block) -> Json:
    """Returns the item for a whole call of any other tool.

    A call that does not fit the tool's type of item comes as a function's, so that the client can answer with an error.
    """
    try:
        fields = None if block.is_cut else _typed_fields(address, block)
    except ValidationError:
        fields = None
    if fields is None:
        return function_item(address) | {"arguments": block.text}
    return fields


def _typed_fields(address: Address, block: Block) -> Json:
    if address.kind == "custom":
        return {"type": "custom_tool_call", "id": new_id("ctc_"), **_called(address), "input": custom_input(block.text)}
    arguments = block.arguments() or {}
    item: Json = {"type": f"{address.kind}_call", "id": new_id("tc_"), "call_id": new_id("call_")}
    if address.kind == "tool_search":
        return item | {"execution": "client", "arguments": arguments}
    if address.kind == "local_shell":
        return item | {
            "action": {"type": "exec", "env": {}, **_LocalShellAction.model_validate(arguments).model_dump()}
        }
    if address.kind == "shell":
        return item | {"action": _ShellAction.model_validate(arguments).model_dump(), "environment": {"type": "local"}}
    operation = _Operation.model_validate(arguments)
    return item | {"operation": operation.model_dump(exclude={"diff"} if operation.type == "delete_file" else None)}


def _called(address: Address) -> Json:
    fields = {"call_id": new_id("call_"), "name": address.name}
    if address.namespace:
        fields["namespace"] = address.namespace
    return fields
