"""An agent's run parks while a tool waits for its next try."""

from datetime import timedelta

from flowfn import RetryPolicy, Worker, current_step, task
from flowfn.agents import ScriptedModel, create_agent
from flowfn.testing import FakeClock

HOUR = timedelta(hours=1)


def test_a_worker_parks_the_agent_and_asks_the_model_nothing_twice(tmp_path):
    @task(retry_policy=RetryPolicy(HOUR, max_interval=HOUR, jitter=False))
    def price(item: str) -> int:
        """Look up a price."""
        if current_step().attempt == 1:
            raise ConnectionError("down")
        return 40

    model = ScriptedModel([("price", {"item": "lamp"}), "It costs 40."])
    agent = create_agent(model, [price], checkpointer=tmp_path / "runs.db")
    thread = agent.thread("t")
    with FakeClock() as clock:
        thread.enqueue({"messages": "How much?"})
        Worker(agent).run(until_idle=True)
        assert thread.outcome().status == "sleeping"
        clock.advance(2 * HOUR)
        Worker(agent).run(until_idle=True)
    texts = [message.text for message in thread.outcome().value["messages"]]
    assert (texts[2:], len(model.requests)) == (["40", "It costs 40."], 2)
