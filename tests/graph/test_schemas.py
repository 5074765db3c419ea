"""What a state's class says: defaults, aliases, and the schemas that describe it."""

import dataclasses
import itertools
import operator
from typing import Annotated, TypedDict

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from pydantic.alias_generators import to_camel
from typing_extensions import NotRequired

from flowfn import Command, InMemorySaver, entrypoint, interrupt
from flowfn.graph import (
    DeltaChannel,
    InvalidUpdateError,
    MessageGraph,
    RemainingSteps,
    add_messages,
)
from tests.graph.support import THREAD, wired


class Model(BaseModel):
    log: Annotated[list, operator.add] = ["first"]
    best: Annotated[int, min] = 99


@dataclasses.dataclass
class Record:
    log: Annotated[list, operator.add] = dataclasses.field(default_factory=lambda: ["first"])
    best: Annotated[int, min] = 99


def asks(state):
    return {"log": [interrupt("Go on?")]}


@pytest.mark.parametrize("schema", [Model, Record])
def test_a_reducer_starts_from_the_default(schema):
    graph = wired("^>a", schema=schema).compile()
    assert graph.invoke({}) == {"log": ["first", "a"], "best": 99}
    assert graph.invoke({"log": ["in"], "best": 5}) == {"log": ["first", "in", "a"], "best": 5}
    assert graph.invoke(schema(best=5)) == {"log": ["first", "a"], "best": 5}


def test_a_subgraph_does_not_add_the_default_again():
    seen = []
    inner = wired("^>b", schema=Model, b=lambda state: seen.append(state.log)).compile()
    wired("^>a", schema=Model, a=inner).compile().invoke({})
    assert seen == [["first"]]


def test_a_default_is_made_once_for_a_thread_even_if_the_reducer_works_in_place():
    numbers = itertools.count()

    class Numbered(BaseModel):
        log: Annotated[list, operator.iadd] = Field(default_factory=lambda: [next(numbers)])

    builder = wired("a>b", schema=Numbered, b=asks)
    graph = builder.set_conditional_entry_point(lambda state: "a").compile(InMemorySaver())
    graph.invoke({"log": ["in"]}, THREAD)
    assert graph.get_state(THREAD).values == {"log": [0, "in", "a"]}
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": [0, "in", "a", "yes"]}
    assert graph.invoke({}, THREAD)["log"] == [0, "in", "a", "yes", "a"]
    assert next(numbers) == 1


def test_a_run_that_recorded_no_default_goes_on_without_it():
    class Earlier(BaseModel):
        log: Annotated[list, operator.add] = []
        best: Annotated[int, min] = 0

    saver = InMemorySaver()
    before, after = (
        wired("^>a a>b", schema=schema, b=asks).compile(saver, name="same")
        for schema in (Earlier, Model)
    )
    before.invoke({"log": ["in"]}, THREAD)
    assert after.get_state(THREAD).values == {"log": ["in", "a"], "best": 0}
    assert after.invoke(Command(resume="yes"), THREAD) == {"log": ["in", "a", "yes"], "best": 0}


@pytest.mark.parametrize("as_node", [None, "a"])
def test_an_edit_of_an_empty_thread_starts_from_the_default(as_node):
    graph = wired("^>a a>b", schema=Model).compile(InMemorySaver())
    graph.update_state(THREAD, {"log": ["edit"]}, as_node=as_node)
    assert graph.get_state(THREAD).values == {"log": ["first", "edit"], "best": 99}


def test_none_is_no_value_to_reduce_from():
    class Optional(BaseModel):
        log: Annotated[list | None, operator.add] = None

    assert wired("^>a", schema=Optional).compile().invoke({}) == {"log": ["a"]}


def test_default_messages_come_before_the_input_and_keep_their_ids():
    class Chat(BaseModel):
        messages: Annotated[list, add_messages] = [("system", "Be brief.")]

    graph = wired("^>a", schema=Chat, a=lambda state: interrupt("?")).compile(InMemorySaver())
    paused = graph.invoke({"messages": ["Hi"]}, THREAD)["messages"]
    assert [each.type for each in paused] == ["system", "human"]
    assert graph.get_state(THREAD).values["messages"] == paused


class Aliased(BaseModel):
    user_name: str = Field("nobody", alias="userName")


class Generated(BaseModel, alias_generator=to_camel):
    user_name: str


class Nested(BaseModel):
    user_name: str = Field(
        "nobody", validation_alias=AliasChoices(AliasPath("users", 1), "userName")
    )


@pydantic.dataclasses.dataclass
class Checked:
    user_name: str = Field("nobody", alias="userName")


@pytest.mark.parametrize("schema", [Aliased, Generated, Nested, Checked])
@pytest.mark.parametrize("key", ["user_name", "userName"])
def test_a_field_takes_a_value_by_its_name_or_its_alias(schema, key):
    builder = wired("^>a", schema=schema, a=lambda state: {key: state.user_name + "!"})
    graph = builder.compile(InMemorySaver())
    assert graph.invoke({key: "ada"}, THREAD, version="v2").value.user_name == "ada!"
    graph.update_state(THREAD, {key: "bob"})
    assert graph.get_state(THREAD).values == {"user_name": "bob"}


def test_the_values_of_a_pause_are_of_the_states_class():
    graph = wired("^>a ^>b", schema=Model, b=asks).compile(InMemorySaver())
    parts = list(graph.stream({}, THREAD, stream_mode="values", version="v2"))
    assert any(part["interrupts"] for part in parts)
    assert {type(part["data"]) for part in parts} == {Model}


def test_a_subgraphs_values_and_the_checkpoints_are_of_their_states_classes():
    inner = wired("^>b", schema=Record, b=asks).compile()
    graph = wired("^>a", schema=Model, a=inner).compile(InMemorySaver())
    options = {"stream_mode": ["values", "checkpoints"], "version": "v2", "subgraphs": True}
    kinds = set()
    for part in graph.stream({}, THREAD, **options):
        state = part["data"] if part["type"] == "values" else part["data"]["values"]
        kinds.add((len(part["ns"]), type(state)))
    assert kinds == {(0, Model), (1, Record)}


def test_a_bare_list_never_shows_its_inner_key():
    def twice(state):
        return [Command(update=[1]), Command(update=[2])]

    builder = wired("^>a a>b", schema=Annotated[list, operator.add], a=twice, b=lambda state: [3])
    assert list(builder.compile().stream([0])) == [{"a": [[1], [2]]}, {"b": [3]}]
    with pytest.raises(InvalidUpdateError, match="both set the state"):
        wired("^>a ^>b", schema=list, a=list, b=list).compile().invoke([0])


def test_a_message_graph_is_a_list_of_messages():
    builder = MessageGraph().add_node("echo", lambda messages: ("ai", messages[-1].text))
    assert [each.type for each in builder.set_entry_point("echo").compile().invoke("Hi")] == [
        "human",
        "ai",
    ]


def test_a_delta_channels_reducer_gets_lists_of_updates():
    class Batched(TypedDict):
        log: Annotated[list, DeltaChannel(lambda log, updates: sum(updates, log))]

    graph = wired("^>a ^>b", schema=Batched).compile(InMemorySaver())
    graph.invoke({"log": ["in"]}, THREAD)
    assert graph.get_state(THREAD).values == {"log": ["in", "a", "b"]}


def test_json_schemas_have_the_keys_that_a_caller_can_give():
    class Odd(TypedDict):
        json: int
        _hidden: Annotated[NotRequired[str], "a remark"]
        left: RemainingSteps

    graph = wired("^>a", schema=Odd).compile()
    described = graph.get_input_jsonschema()
    types = {name: each["type"] for name, each in described["properties"].items()}
    assert (types, described["required"]) == ({"json": "integer", "_hidden": "string"}, ["json"])
    assert graph.get_context_jsonschema() is None


def test_a_flows_schemas_come_from_its_annotations():
    @entrypoint(context_schema=Record)
    def count(words: list[str], *, previous=None) -> entrypoint.final[int, str]: ...

    assert count.get_input_jsonschema()["items"] == {"type": "string"}
    assert count.get_output_jsonschema()["type"] == "integer"
    assert count.get_context_jsonschema()["properties"]["best"]["default"] == 99
