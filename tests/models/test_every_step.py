"""The harness notices a flow that pays for a call twice."""

import pytest

from flowfn import entrypoint, task
from tests.models.every_step import kill_at_every_step
from tests.models.openai_server import OpenAIServer, note

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("unrecorded", ["model 0", "tool", "model 1"])
def test_a_call_that_is_no_step_is_found(tmp_path, unrecorded):
    @task
    def call(label):
        note(server.url, label)

    def flow():
        for label in ("model 0", "tool", "model 1"):
            call.fn(label) if label == unrecorded else call(label).result()

    complaint = "a finished call was repeated|no commit kept"
    with OpenAIServer([]) as server, pytest.raises(AssertionError, match=complaint):
        kill_at_every_step(server, tmp_path, lambda path: entrypoint(checkpointer=path)(flow))
