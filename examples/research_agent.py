"""A research agent: subagents search a folder of text files in parallel, and it writes a report.

    python examples/research_agent.py [TOPIC ...] [--folder DIR] [--model openai:gpt-5] [--db FILE]

The default folder is a copy of flowfn's manual. No file is changed without your approval. With no
model, a script makes the choices, and the searching and reading are real. With --db, the same
command continues a run that was stopped.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from flowfn import SqliteSaver
from flowfn.agents import FilesystemBackend, ScriptedModel, create_deep_agent
from flowfn.agents.middleware import ModelCallLimitMiddleware

# The agent

RESEARCHER = {
    "name": "researcher",
    "description": "Finds what the files say about one topic.",
    "system_prompt": "Search the files for the topic. Quote what you find, and name the file.",
    "middleware": [ModelCallLimitMiddleware(run_limit=15)],
}


def research_agent(model, folder, checkpointer):
    decisions = {"allowed_decisions": ["approve", "reject"]}
    return create_deep_agent(
        model,
        system_prompt="Plan, give each topic to a researcher, and put the findings in /report.md.",
        subagents=[RESEARCHER],
        backend=FilesystemBackend(folder),
        interrupt_on={"write_file": decisions, "edit_file": decisions},
        checkpointer=checkpointer,
    )


def research(agent, topics):
    request = "\n".join(["Research these topics:", *topics])
    thread = agent.thread(", ".join(topics))
    outcome = thread.run({"messages": request})
    while outcome.status == "paused":
        question = outcome.interrupts[0]
        decisions = [decide(action) for action in question.value["action_requests"]]
        outcome = thread.resume({"decisions": decisions}, to=question)
    return outcome.value


def decide(action):
    for name, value in action["args"].items():
        show(f"{name}: {value}")
    try:
        is_allowed = input(f"Allow {action['name']}? [y/N] ").strip().lower() == "y"
    except EOFError:
        is_allowed = False
    return {"type": "approve" if is_allowed else "reject"}


def show(text):
    """Files and models may send control characters, which must not reach the terminal."""
    print("".join(c if c.isprintable() or c == "\n" else "?" for c in text))


# What stands in for a model


def scripted(messages):
    is_researcher = messages[0].text == RESEARCHER["system_prompt"]
    turn = sum(message.type == "ai" for message in messages)
    return (as_researcher if is_researcher else as_lead)(turn, messages[1].text, messages)


def as_lead(turn, request, messages):
    topics = request.splitlines()[1:]

    def plan(status):
        return "write_todos", {"todos": [{"content": t, "status": status} for t in topics]}

    if turn == 0:
        tasks = [("task", {"subagent_type": "researcher", "description": t}) for t in topics]
        return [plan("in_progress"), *tasks]
    if turn == 1:
        findings = "\n\n".join(message.text for message in messages if message.name == "task")
        report = {"file_path": "/report.md", "content": f"# Findings\n\n{findings}\n"}
        return [plan("completed"), ("write_file", report)]
    write = next(message for message in messages if message.name == "write_file")
    return "The report was not saved." if write.status == "error" else "It is in report.md."


def as_researcher(turn, topic, messages):
    last = messages[-1].text
    if turn == 0:
        return "grep", {"pattern": topic, "output_mode": "count"}
    lines = [line.rpartition(": ") for line in messages[3].text.splitlines()]
    counts = {path: int(count) for path, _, count in lines if count.isdigit()}
    if not counts:
        return f"## {topic}\n\nNo file mentions it."
    best = max(counts, key=counts.get)
    if turn == 1:
        return "grep", {"pattern": topic, "path": best, "output_mode": "content"}
    if turn == 2:
        line = int(last.removeprefix(f"{best}:").partition(":")[0])
        return "read_file", {"file_path": best, "offset": line - 1, "limit": 3}
    quote = "\n".join(f"> {line}" for line in last.splitlines()[1:])
    tally = f"Lines: {sum(counts.values())}. Files: {len(counts)}. Most are in {best}:"
    return f"## {topic}\n\n{tally}\n\n{quote}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("topics", nargs="*", default=["lease", "retry", "pickle"])
    parser.add_argument("--folder", type=Path, help="the files to search")
    parser.add_argument("--model", help="as in openai:gpt-5; it is sent what the agent reads")
    parser.add_argument("--db", help="where to keep the run")
    args = parser.parse_args()
    if args.folder and not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    with tempfile.TemporaryDirectory() as scratch, SqliteSaver(args.db or f"{scratch}/db") as saver:
        folder = args.folder or shutil.copytree(
            Path(__file__).parents[1] / "docs", f"{scratch}/docs"
        )
        agent = research_agent(args.model or ScriptedModel(scripted), folder, saver)
        state = research(agent, args.topics)
    print()
    for todo in state.get("todos", ()):
        show(f"{todo['status']}: {todo['content']}")
    show(state["messages"][-1].text)


if __name__ == "__main__":
    main()
