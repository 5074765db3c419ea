"""The file tools, as a model uses them."""

import os

import pytest

from flowfn import Command, UsageError
from flowfn.agents import FilesystemBackend, FilesystemMiddleware, ScriptedModel, create_deep_agent
from flowfn.graph import START, MessagesState, StateGraph

FILES = {"/a.md": "one\ntwo two\n", "/src/b.py": "two\r\nthree\r\n", "/src/deep/c.py": ""}


def use(*turns, backend=None, files=None, tools=()):
    """The results of these turns of tool calls, and the state's files."""
    agent = create_deep_agent(ScriptedModel([*turns, "Done"]), tools, backend=backend)
    state = agent.invoke({"messages": "Go", "files": files or {}})
    results = [message for message in state["messages"] if message.type == "tool"]
    assert all((each.status == "error") == each.text.startswith("Error") for each in results)
    return [each.text for each in results], {p: f["content"] for p, f in state["files"].items()}


@pytest.fixture
def root(tmp_path):
    for path, text in FILES.items():
        file = tmp_path / "root" / path[1:]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
    return tmp_path / "root"


def on_disk(root):
    found = (each for each in root.rglob("*") if each.is_file())
    return {f"/{each.relative_to(root).as_posix()}": each.read_bytes().decode() for each in found}


@pytest.fixture(params=["state", "folder"])
def work(request, root):
    if request.param == "state":
        return lambda *turns: use(*turns, files=FILES)
    return lambda *turns: (use(*turns, backend=FilesystemBackend(root))[0], on_disk(root))


def read(path, **more):
    return "read_file", {"file_path": path, **more}


def write(path, text="new"):
    return "write_file", {"file_path": path, "content": text}


def edit(path, old, new, **more):
    return "edit_file", {"file_path": path, "old_string": old, "new_string": new, **more}


def test_looking(work):
    expected = [
        (("ls", {}), "/a.md\n/src/"),
        (("ls", {"path": "src/"}), "/src/b.py\n/src/deep/"),
        (read("a.md", offset=1), "@@ lines 2-2 of 2 @@\ntwo two"),
        (read("/src/deep/c.py"), "The file is empty."),
        (("glob", {"pattern": "*.py"}), "/src/b.py\n/src/deep/c.py"),
        (("glob", {"pattern": "src/*.py"}), "/src/b.py"),
        (("glob", {"pattern": "**/deep/**", "path": "/src"}), "/src/deep/c.py"),
        (("grep", {"pattern": "two"}), "/a.md\n/src/b.py"),
        (("grep", {"pattern": "t.o"}), "Nothing was found."),
        (("grep", {"pattern": "t", "glob": "*.py", "output_mode": "count"}), "/src/b.py: 2"),
        (
            ("grep", {"pattern": "two", "path": "/a.md", "output_mode": "content"}),
            "/a.md:2: two two",
        ),
    ]
    calls, results = zip(*expected, strict=True)
    assert work(list(calls)) == (list(results), FILES)


def test_changing(work):
    _, files = work(
        [write("/new/d.txt"), edit("/a.md", "two", "2", replace_all=True)],
        [edit("/new/d.txt", "new", "é"), edit("/src/b.py", "two\nthree", "2\n3")],
    )
    assert files == {**FILES, "/a.md": "one\n2 2\n", "/new/d.txt": "é", "/src/b.py": "2\r\n3\r\n"}


def test_mistakes_go_back_to_the_model_and_change_nothing(work, root):
    results, files = work(
        [read("/none"), read("/src"), read("/a.md", offset=9), ("ls", {"path": "/none"})],
        [edit("/a.md", "two", "2"), write("/src"), write("/a.md/below"), write("/")],
        [edit("/a.md", "", "2", replace_all=True), write("/nul\0"), write("/src/../x")],
        [edit("/a.md", "four", "4"), edit("/none", "a", "b")],
    )
    assert all(each.startswith("Error") and str(root) not in each for each in results)
    assert files == FILES


def test_a_second_change_in_one_turn_is_refused_aloud(work):
    (first, second), files = work([edit("/a.md", "one", "1"), edit("./a.md", "two two", "2")])
    assert first == "Edited file /a.md" and "did not run" in second
    assert files["/a.md"] == "1\ntwo two\n"


def test_no_path_or_link_leaves_the_folder(root, tmp_path):
    outside = tmp_path / "root-outside"
    outside.mkdir()
    (outside / "secret").write_text("hidden")
    links = {"file": outside / "secret", "dir": outside, "up": "..", "dangling": outside / "new"}
    for name, target in {**links, "loop": "loop", "sly": "loop/../dir"}.items():
        (root / name).symlink_to(target)
    paths = ["../root-outside/secret", "/src/../../root-outside/secret", "..\\root-outside\\secret"]
    paths += ["/file", "/dir/secret", "/dir/new", "/up/root-outside/secret", "/dangling", "/loop"]
    paths += ["/sly/secret", "/sly/new"]
    folders = ["..", "/dir", "/up", "/sly", str(outside)]
    refused, _ = use(
        [read(path) for path in [*paths, str(outside / "secret")]],
        [edit(path, "hidden", "x") for path in paths],
        [write(path) for path in paths],
        [(tool, {"path": f, "pattern": "*"}) for tool in ("ls", "glob", "grep") for f in folders],
        backend=FilesystemBackend(root),
    )
    assert [each for each in refused if not each.startswith("Error")] == []
    found, _ = use(
        [
            ("grep", {"pattern": "hidden"}),
            ("glob", {"pattern": "../**"}),
            ("glob", {"pattern": "*"}),
        ],
        write(str(outside / "secret")),  # An absolute path begins at the agent's own top.
        backend=FilesystemBackend(root),
    )
    assert found[:3] == ["Nothing was found.", "Nothing was found.", "\n".join(FILES)]
    assert on_disk(outside) == {"/secret": "hidden"}


def test_links_inside_work_and_odd_files_are_refused(root, tmp_path):
    (root / "alias").symlink_to("a.md")
    (root / "a.md").chmod(0o750)
    (root / "binary").write_bytes(b"\xff one")
    (root / "large").write_text("one" * 1000)
    os.mkfifo(root / "pipe")
    os.link(root / "src/b.py", tmp_path / "twin")
    results, _ = use(
        [read("/binary"), read("/large"), read("/pipe"), write("/pipe")],
        ("grep", {"pattern": "one"}),
        [edit("/alias", "one", "1"), write("/src/b.py")],
        backend=FilesystemBackend(root, max_file_size_mb=0.001),
    )
    assert all(each.startswith("Error") for each in results[:4]) and results[4] == "/a.md\n/alias"
    assert (root / "a.md").read_text()[0] == "1" and (root / "a.md").stat().st_mode & 0o777 == 0o750
    assert (tmp_path / "twin").read_bytes().decode() == FILES["/src/b.py"]


def test_a_large_result_moves_to_a_file_that_can_be_searched_and_paged(root):
    def dump():
        """Give one very long line."""
        return "x" * 100_000 + "needle"

    def by_the_hit(messages):
        path, line, _ = messages[-1].text.split(":")
        return read(path, offset=int(line) - 1)

    search = (
        "grep",
        {"pattern": "needle", "path": "/large_tool_results", "output_mode": "content"},
    )
    turns = ("dump", {}), search, by_the_hit
    (note, _, page), files = use(*turns, tools=[dump], backend=FilesystemBackend(root))
    [(path, text)] = files.items()
    assert len(note) < 1500 and path in note and text == dump()
    assert page == "@@ lines 51-51 of 51 @@\nneedle"
    assert on_disk(root) == FILES


def test_a_backend_is_checked(tmp_path):
    with pytest.raises(UsageError, match="Create it"):
        FilesystemBackend(tmp_path / "none")
    with pytest.raises(UsageError, match="cannot leave"):
        FilesystemBackend(tmp_path, virtual_mode=False)
    with pytest.raises(UsageError, match=r"FilesystemBackend\(folder\)"):
        use(backend=str(tmp_path))


def test_a_name_may_have_any_kind_of_space(work):
    name = "/9.12\u202fAM.txt"
    assert work(write(name), read(name))[0][1] == "@@ lines 1-1 of 1 @@\nnew"


def test_subagents_use_the_backend_of_a_replaced_middleware(root):
    lister = ScriptedModel([("ls", {}), lambda messages: messages[-1].text])
    team = [{"name": "lister", "description": "Lists.", "model": lister}]
    lead = ScriptedModel([("task", {"description": "List", "subagent_type": "lister"}), "Done"])
    own = FilesystemMiddleware(backend=FilesystemBackend(root))
    state = create_deep_agent(lead, subagents=team, middleware=[own]).invoke({"messages": "Go"})
    assert state["messages"][2].text == "/a.md\n/src/"
    with pytest.raises(UsageError, match="that backend too"):
        create_deep_agent(
            lead, backend=FilesystemBackend(root), middleware=[FilesystemMiddleware()]
        )


def test_a_deep_agent_hands_off():
    def leave() -> Command:
        """Leave."""
        return Command(goto="next", graph=Command.PARENT)

    agent = create_deep_agent(ScriptedModel([("leave", {})]), [leave])
    graph = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")
    graph.add_node("next", lambda state: {"messages": ["Here"]})
    assert graph.compile().invoke({"messages": "Go"})["messages"][-1].text == "Here"


def test_a_path_of_absurd_depth_goes_back_to_the_model(work):
    assert work(write("a/" * 1500 + "b")) == (
        ["Error: a path may be at most 100 folders deep."],
        FILES,
    )


def delete(path):
    return "delete_file", {"file_path": path}


def test_globs_with_alternatives():
    files = dict.fromkeys(["/a.md", "/b/c.txt", "/b/d.py", "/{x,y}", "/n1", "/n2", "/n3"], "")
    expected = {
        "*.{md,txt}": "/a.md\n/b/c.txt",
        "*.{md, txt}": "/a.md\n/b/c.txt",
        "{/a.md,b/{c.txt,*.{py,rs}}}": "/a.md\n/b/c.txt\n/b/d.py",
        "{x,y}": "/{x,y}",
        "n{2..9}": "/n2\n/n3",
        "n[^2]": "/n1\n/n3",
    }
    patterns = [*expected, "{a,b}" * 40, "{0..999999999}"]
    results, _ = use([("glob", {"pattern": each}) for each in patterns], files=files)
    assert results[:-2] == list(expected.values())
    assert all("too many alternatives" in each for each in results[-2:])


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        ("a\r\nb\r\n", "a", "1\n2", "1\r\n2\r\nb\r\n"),
        ("a\r\nb\r\n", "\nb", "", "a\r\n"),
        ("a\r\nb\r\n", "a\r", "1", "1\r\nb\r\n"),
        ("a\r\nb\r\n", "a\r\nb", "1\n2", "1\r\n2\r\n"),
        ("a\r\nb", "b", "1\n2", "a\r\n1\r\n2"),
        ("a\r\nb\na\n", "a", "1\n2", "1\r\n2\r\nb\n1\n2\n"),
        ("a\r\nb\nc", "a\nb\nc", "1", "1"),
        ("a\r\nb\r\n", "\r\n", "\n", "a\nb\n"),
        ("a\r\nb\r\n", "\r", "", "a\nb\n"),
    ],
)
def test_an_edit_keeps_the_line_endings(text, old, new, expected):
    assert use(edit("/f", old, new, replace_all=True), files={"/f": text})[1] == {"/f": expected}


def test_deleting(work):
    results, files = work(
        [delete("a.md"), edit("/a.md", "one", "1")],
        [delete("/a.md"), delete("/src"), delete("/"), delete("/src/*.py"), delete("/../x")],
    )
    assert results[0] == "Deleted file /a.md"
    assert all(each.startswith("Error") for each in results[1:])
    assert files == {path: text for path, text in FILES.items() if path != "/a.md"}


def test_deleting_a_link_leaves_its_target(root):
    (root.parent / "outside").write_text("Kept")
    (root / "in").symlink_to(root / "a.md")
    (root / "out").symlink_to(root.parent, target_is_directory=True)
    (inside, outside), _ = use(
        [delete("/in"), delete("/out/outside")], backend=FilesystemBackend(root)
    )
    assert (inside, outside[:5]) == ("Deleted file /in", "Error")
    assert [(root / name).exists() for name in ("in", "a.md", "../outside")] == [False, True, True]
