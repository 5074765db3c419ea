"""`FilesystemMiddleware`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from langchain_core.messages import HumanMessage, ToolMessage

from flowfn import Command, UsageError
from flowfn.agents._deep.backends import Backend, Changes, StateBackend
from flowfn.agents._deep.file_tools import LARGE_RESULTS, FileTools
from flowfn.agents._deep.merging import CONFLICT, FilesState, digest, file_of
from flowfn.agents._state import last_turn
from flowfn.agents._tool_results import with_results_changed
from flowfn.agents.middleware._base import AsyncToolHandler, PortableMiddleware
from flowfn.agents.middleware._requests import ToolCallRequest

ASSUMED_INPUT_LIMIT = 128_000

_CHARACTERS_PER_TOKEN = 4
_PREVIEW = 1_000


class FilesystemMiddleware(PortableMiddleware):
    """Give the model the file tools, and move each large result of another tool to a file.

    Args:
        tool_token_limit_before_evict: What counts as large. With None, nothing is moved.
    """

    state_schema = FilesState
    _input_limit = ASSUMED_INPUT_LIMIT
    """The model's, in tokens. The results of one turn may fill half of it."""

    def __init__(
        self, *, backend: Backend | None = None, tool_token_limit_before_evict: int | None = 20_000
    ) -> None:
        if not isinstance(backend, Backend | None):
            raise UsageError(
                "backend= takes StateBackend() or FilesystemBackend(folder) from flowfn.agents, "
                f"not {backend!r}."
            )
        self._backend = backend
        self.tools = FileTools(backend or StateBackend()).all()
        self._limit = tool_token_limit_before_evict

    async def abefore_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        aside = {path: file for path, file in state["files"].items() if CONFLICT in file}
        notes = [_conflict(path, file[CONFLICT]) for path, file in aside.items()]
        files = {path: file_of(file["content"]) for path, file in aside.items()}
        messages: list[Any] = self._fitted(last_turn(state["messages"])[1], files)
        messages += [HumanMessage("\n".join(notes))] if notes else []
        return {"files": files, "messages": messages} if messages else None

    def _fitted(self, results: list[ToolMessage], files: Changes) -> list[ToolMessage]:
        """Move a turn's largest results to `files` until the rest fit, and give their stand-ins."""
        if self._limit is None or not results:
            return []
        room = self._input_limit // 2 * _CHARACTERS_PER_TOKEN
        excess, changed = sum(len(each.text) for each in results) - room, []
        for result in sorted(results, key=lambda each: -len(each.text)):
            file: Changes = {}
            short = _moved(result, room // len(results) // 2, file) if excess > 0 else result
            if (saved := len(result.text) - len(short.text)) > 0:
                excess -= saved
                files |= file
                changed.append(short)
        return changed

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncToolHandler) -> Any:
        result = await handler(request)
        if self._limit is None or any(request.tool is tool for tool in self.tools):
            return result
        if getattr(result, "graph", None):  # The parent graph has no files to move it to.
            return result
        moved: Changes = {}
        most = self._limit * _CHARACTERS_PER_TOKEN
        result = with_results_changed(result, lambda message: _moved(message, most, moved))
        if not moved:
            return result
        if isinstance(result, ToolMessage):
            result = Command(update={"messages": [result]})
        files = {**result.update.get("files", {}), **moved}
        return replace(result, update={**result.update, "files": files})


def _conflict(path: str, wanted: str) -> str:
    if path == wanted:
        return f"One call deleted {path} while another changed it. The changed file is kept."
    return (
        f"Two calls changed {wanted} at once. It holds the first one's version, and "
        f"{path} holds the other's. Read both, and merge them."
    )


def _moved(message: ToolMessage, most: int, files: Changes) -> ToolMessage:
    text = str(message.text)
    if len(text) <= most:
        return message
    path = f"{LARGE_RESULTS}/{digest(text)[:16]}"
    files[path] = file_of(text)
    note = (
        f"This result has {len(text):,} characters, so it is in {path} instead. Use grep with "
        f"that path, or read_file in pages. It begins:\n{text[: min(_PREVIEW, most)]}"
    )
    blocks = [] if isinstance(message.content, str) else message.content
    media = [each for each in blocks if isinstance(each, dict) and each.get("type") != "text"]
    content = [{"type": "text", "text": note}, *media] if media else note
    return message.model_copy(update={"content": content})
