"""Turns an Anthropic conversation into chat messages. Whatever a client may have kept in it is rendered or noted."""

from collections.abc import Sequence

from braid.server.fields import note_ignored
from braid.server.routes.anthropic.content import (
    Compaction,
    ContentBlock,
    Document,
    SearchResult,
    Text,
    Thinking,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolSearchResult,
    ToolUse,
    Turn,
)
from braid.server.routes.parts import left_out, refuse_media
from braid.server.routes.toolbox import Toolbox
from braid.server.routes.transcript import Transcript, as_text, joined, set_apart, unseal
from braid.server.routes.unions import Other

# Claude Code opens its system prompt with this line. It differs between requests, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_TEXT_SOURCES = ("text", "content")
_RECORDS = ("fallback", "mcp_tool_listing")  # blocks in which Anthropic's servers tell the client what they did


class History:
    """Reads a system prompt and turns into a transcript, and their changes of tools into a toolbox."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.transcript = Transcript()
        self.effort: str | None = None  # that a system message has set for the current turn
        self.loading_call_ids: set[str] = set()  # of the calls whose results describe tools
        self._toolbox = toolbox
        self._num_system_messages = 0  # that the system prompt made

    def read(self, system: str | list[Text], turns: list[Turn]) -> None:
        texts = [system] if isinstance(system, str) else [block.text for block in system]
        texts = [_without_billing_header(text) for text in texts]
        if any(texts):
            self.transcript.start("system", *texts)
        self._num_system_messages = len(self.transcript)

        _refuse_new_media(turns)
        last_user_index = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            if turn.role == "assistant":
                self._read_assistant(turn)
            elif turn.role == "user":
                self._read_user(turn)
            else:
                self._read_system(turn, is_cleared=turn.clear_at != "never" and index < last_user_index)

    def _read_system(self, turn: Turn, is_cleared: bool) -> None:
        self.effort = turn.output_config.effort or self.effort
        blocks = [block for block in turn.blocks() if not (is_cleared and isinstance(block, Text))]
        texts = self._texts(blocks)
        if any(texts):
            self.transcript.start("system", *texts)

    def _read_user(self, turn: Turn) -> None:
        """Adds a user's turn, whose tool results are messages of their own, before its text."""
        others = [block for block in turn.blocks() if not self._add_own_message(block)]
        if others or not turn.blocks():
            self.transcript.start("user", *self._texts(others))

    def _read_assistant(self, turn: Turn) -> None:
        """Adds an assistant's turn, which the results of tools that Anthropic ran divide into several messages."""
        self.transcript.start("assistant")
        for block in turn.blocks():
            if isinstance(block, Thinking):
                self.transcript.add_reasoning(block.thinking or unseal(block.signature))
            elif isinstance(block, ToolUse):
                self.transcript.add_call(block.id, block.name, block.input)
            elif not self._add_own_message(block):
                self.transcript.add("assistant", self._block_text(block))

    def _add_own_message(self, block: ContentBlock) -> bool:
        """Adds a block that is a message by itself, and returns whether this one is."""
        if isinstance(block, ToolResult):
            self.transcript.add_result(block.tool_use_id, *self._result_texts(block))
        elif isinstance(block, ToolSearchResult):
            self.loading_call_ids.add(block.tool_use_id)
            found = self._text(block.content.tool_references)
            self.transcript.add_result(block.tool_use_id, found or block.content.error_code)
        elif isinstance(block, Other) and block.type.endswith("_tool_result"):
            fields = block.fields()
            self.transcript.add_result(str(fields.get("tool_use_id", "")), as_text(fields.get("content", "")))
        elif isinstance(block, Compaction):
            self._compact(block)
        else:
            return False
        return True

    def _compact(self, block: Compaction) -> None:
        if not block.content:
            return
        self.transcript.forget(self._num_system_messages)
        self._toolbox.forget_descriptions()
        texts = ["[A summary of the conversation so far:]", block.content, self._text(block.tool_changes)]
        self.transcript.start("user", joined(texts))

    def _result_texts(self, result: ToolResult) -> list[str]:
        if any(isinstance(part, ToolReference) for part in _listed(result.content)):
            self.loading_call_ids.add(result.tool_use_id)
        if result.is_error or result.status == "failed":
            return [f"Error: {self._text(result.content)}"]
        if result.status == "running":
            return [f"[The call is still running.]\n{self._text(result.content)}"]
        return self._texts(result.content)

    def _texts(self, content: str | Sequence[ContentBlock]) -> list[str]:
        """Returns the parts of a message."""
        if isinstance(content, str):
            return [content]
        return [
            block.text if isinstance(block, Text) else set_apart(self._block_text(block), len(content))
            for block in content
        ]

    def _text(self, content: str | Sequence[ContentBlock]) -> str:
        if isinstance(content, str):
            return content
        return joined([self._block_text(block) for block in content])

    def _block_text(self, block: ContentBlock) -> str:
        if isinstance(block, Text):
            return block.text
        if isinstance(block, Document | SearchResult):
            return self._document_text(block)
        if isinstance(block, ToolReference):
            return self._toolbox.load(block.tool_name)
        if isinstance(block, ToolChange):
            return self._change_tools(block)
        if isinstance(block, Thinking) or block.type in _RECORDS:
            return ""
        if isinstance(block, Other) and block.type == "browser_state":
            return as_text(block.fields())
        return _left_out(block.type)

    def _document_text(self, block: Document | SearchResult) -> str:
        if block.citations.enabled:
            note_ignored("messages[].content[].citations")
        if isinstance(block, SearchResult):
            return joined([block.title, block.source, self._text(block.content)])
        source = block.source
        if source.type not in _TEXT_SOURCES:
            return joined([block.title, block.context, _left_out("document")])
        return joined([block.title, block.context, source.data or self._text(source.content)])

    def _change_tools(self, change: ToolChange) -> str:
        tool = change.tool
        name = tool.name
        if tool.definition is not None:
            function = tool.definition.function()
            if function is None:
                return ""
            self._toolbox.define(function)
            name = function["name"]
        elif tool.type != "tool_reference":
            note_ignored("tools[].mcp_toolset")
            return ""
        return self._toolbox.load(name) if change.type == "tool_addition" else self._toolbox.withdraw(name)


def _left_out(kind: str) -> str:
    note_ignored(f"messages[].content[].{kind}")
    return left_out(kind)


def _listed(content: str | Sequence[ContentBlock]) -> Sequence[ContentBlock]:
    return () if isinstance(content, str) else content


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _refuse_new_media(turns: list[Turn]) -> None:
    """Refuses what the user has just sent and the model cannot read. Beside tool results, it is a tool's."""
    index = max((index for index, turn in enumerate(turns) if turn.role != "system"), default=0)
    blocks = turns[index].blocks()
    if turns[index].role != "user" or any(isinstance(block, ToolResult) for block in blocks):
        return
    for number, block in enumerate(blocks):
        is_binary = isinstance(block, Document) and block.source.type not in _TEXT_SOURCES
        if is_binary or isinstance(block, Other):
            refuse_media(block.type, f"messages[{index}].content[{number}]")
