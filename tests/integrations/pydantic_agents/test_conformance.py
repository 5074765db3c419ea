"""Pydantic AI's own suite for durable engines, with no cell declared as less than supported."""

from itertools import count

import pytest
from pydantic_ai.durable_exec import conformance

from flowfn import entrypoint
from flowfn.integrations.pydantic_ai import FlowfnDurability

pytestmark = pytest.mark.slow


class Engine:
    name = "flowfn"

    def __init__(self, path):
        self.path, self.ids = path, map(str, count())

    def durability(self):
        return FlowfnDurability()

    async def run(self, agent, prompt):
        @entrypoint(checkpointer=self.path)
        async def flow(prompt):
            output = (await agent.run(prompt)).output
            self.outputs.append(output)
            # The run is left unfinished, so a recovery has to replay it.
            raise ConnectionError

        self.flow, self.agent = flow, agent
        thread = flow.thread(next(self.ids))
        return await self.report(thread, thread.arun(prompt))

    async def recover(self, run, *, after=None):
        thread = self.flow.thread(run.id)
        before = None if after is None else (await thread.asteps())[after]
        fork = await thread.afork(next(self.ids), before=before)
        return await self.report(fork, fork.aresume())

    async def report(self, thread, running):
        self.outputs = []
        with pytest.raises(ConnectionError):
            await running
        steps = await thread.asteps()

        def named(status):
            return [s.name.removeprefix(self.agent.name) for s in steps if s.status == status]

        [output] = self.outputs
        return conformance.EngineRun(thread.id, output, named("done"), failed=named("failed"))


class TestFlowfn(conformance.DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine(tmp_path / "runs.db")
