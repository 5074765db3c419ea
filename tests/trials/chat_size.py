"""How large a chat's file gets: `python -m tests.trials.chat_size [turns] [variant ...]`."""

import argparse
import random
import string
import sys
import tempfile
import time
from pathlib import Path

from flowfn import JsonSerializer, SqliteSaver, entrypoint, task

BYTES_PER_TURN = 4000

VARIANTS = {
    "plain": {},
    "final": {"final": True},
    "final-reply": {"final": "reply"},
    "secret": {"secret": "s3cret"},
    "json": {"serializer": JsonSerializer()},
    "json-final-secret": {"serializer": JsonSerializer(), "final": True, "secret": "s3cret"},
    "langchain": {"langchain": True},
    "langchain-final-secret": {"langchain": True, "final": True, "secret": "s3cret"},
}


def text(seed):
    return "".join(random.Random(seed).choices(string.ascii_letters + " ", k=200))


def message(role, content, langchain):
    if not langchain:
        return {"role": role, "content": content}
    from langchain_core.messages import AIMessage, HumanMessage

    return (HumanMessage if role == "user" else AIMessage)(content, id=content[:36])


def make_chat(saver, *, final=False, langchain=False):
    @task
    def reply(question):
        return message("assistant", text(question), langchain)

    @entrypoint(checkpointer=saver)
    def chat(question, *, previous=None):
        history = [*(previous or []), message("user", question, langchain)]
        history.append(reply(question).result())
        value = history[-1] if final == "reply" else history
        return entrypoint.final(value=value, save=history) if final else history

    return chat


def measure(folder, turns, *, final=False, langchain=False, **options):
    """The file's size after a chat, of which some old turns are then read back and checked."""
    path = Path(folder) / "chat.db"
    saver = SqliteSaver(path, fsync=False, **options)
    thread = make_chat(saver, final=final, langchain=langchain).thread("chat")
    sample = {}
    for turn in range(turns):
        value = thread.start(text(turn)).value
        if turn % max(1, turns // 20) == 0:
            sample[turn] = value
    assert final == "reply" or len(value) == 2 * turns
    outcomes = thread.runs()
    assert {turn: outcomes[turn].value for turn in sample} == sample
    saver.close()
    return sum(file.stat().st_size for file in path.parent.glob("chat.db*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("turns", type=int, nargs="?", default=400)
    parser.add_argument("variants", nargs="*", help=f"any of: {', '.join(VARIANTS)}")
    given = parser.parse_args()
    if unknown := set(given.variants) - set(VARIANTS):
        parser.error(f"unknown variants: {', '.join(sorted(unknown))}")
    limit, largest = BYTES_PER_TURN * max(given.turns, 100), 0
    for name in given.variants or VARIANTS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            size = measure(folder, given.turns, **VARIANTS[name])
        took, largest = time.monotonic() - began, max(largest, size)
        print(f"{name:24}{given.turns} turns  {size / 1e6:6.2f} MB  {took:6.1f} s", flush=True)
    return f"Over the limit of {limit / 1e6:.2f} MB." if largest >= limit else 0


if __name__ == "__main__":
    sys.exit(main())
