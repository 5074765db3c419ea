"""A flow as a real `Runnable` of LangChain's, from which its other methods are borrowed."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from flowfn._model.extras import how_to_install

try:
    from langchain_core.runnables import Runnable, RunnableConfig
except ImportError as error:
    raise ImportError(
        f"This method is LangChain's, which is missing. {how_to_install('agents')}"
    ) from error


class FlowRunnable(Runnable[Any, Any]):
    def __init__(self, flow: Any) -> None:
        self.flow, self.name = flow, flow.get_name()

    def __repr__(self) -> str:
        return repr(self.flow)

    @property
    def InputType(self) -> Any:
        return self.flow.InputType

    @property
    def OutputType(self) -> Any:
        return self.flow.OutputType

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.flow.get_input_schema()

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.flow.get_output_schema()

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self.flow.invoke(input, config, **options)

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        return await self.flow.ainvoke(input, config, **options)

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Iterator[Any]:
        yield from self.flow.stream(input, config, **options)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        async with aclosing(self.flow.astream(input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk
