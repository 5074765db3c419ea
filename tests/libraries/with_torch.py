"""PyTorch's tensors count by their content, and a training loop resumes to the same weights.

PyTorch is too large for the `test` extra. Install it, and name this file to pytest.
"""

import copy

import pytest
import torch

from flowfn import FlowWarning, InMemorySaver, ReplayMismatch, entrypoint, interrupt, task

TENSORS = [
    lambda n: torch.arange(6.0) * n,
    lambda n: torch.tensor(n),
    lambda n: (torch.arange(6) * n).reshape(2, 3).T,
    lambda n: (torch.arange(6) * n)[::2],
    lambda n: torch.tensor([n]).expand(3),
    lambda n: torch.full((2,), n, dtype=torch.bfloat16),
    lambda n: torch.tensor([n * 1j]).conj(),
    lambda n: torch.ones(2, requires_grad=True) * n,
    lambda n: (torch.eye(3) * n).to_sparse(),
    lambda n: torch.zeros(0, n),
    lambda n: torch.Generator().manual_seed(n),
]


@pytest.mark.parametrize("make", TENSORS)
def test_content_counts_and_the_address_does_not(make):
    made, calls = [make(1)], []

    @task(inline=True)
    def use(value):
        calls.append(value)

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        use(made[-1])
        interrupt("Go on?")

    flow.thread("t").run()
    made.append(make(2))
    with pytest.raises(ReplayMismatch):
        flow.thread("t").resume(True)
    made.append(make(1))
    assert flow.thread("t").run().status == "done" and len(calls) == 1


def network(width):
    torch.manual_seed(0)
    layers = torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout()
    return torch.nn.Sequential(*layers), torch.randn(8, width)


@pytest.mark.parametrize("width", [3, 700])
def test_training_goes_on_from_the_recorded_weights_gradients_and_moments(width):
    def backward(model, batch, noise):
        model(batch + torch.randn(batch.shape, generator=noise)).square().mean().backward()

    def update(optimizer):
        optimizer.step()
        optimizer.zero_grad()

    def train(backward, update, pause):
        model, batch = network(width)
        optimizer, noise = torch.optim.Adam(model.parameters()), torch.Generator().manual_seed(1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for epoch in range(3):
            backward(model, batch, noise)
            pause(epoch)
            update(optimizer)
            schedule.step()
        return copy.deepcopy(model.state_dict())

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        steps = task(backward, inline=True, changes=["model", "noise"])
        return train(steps, task(update, inline=True, changes="optimizer"), interrupt)

    outcome = flow.thread("t").run()
    while outcome.status == "paused":
        outcome = flow.thread("t").resume(True)
    expected = train(backward, update, lambda epoch: None)
    torch.testing.assert_close(outcome.value, expected, rtol=0, atol=0)


@pytest.mark.parametrize("width", [3, 700])
def test_training_without_changes_is_a_doubt(width):
    @task(inline=True)
    def train(model, batch):
        model(batch).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        train(*network(width))

    with pytest.warns(FlowWarning, match="changes='model'"):
        flow.thread("t").run()
