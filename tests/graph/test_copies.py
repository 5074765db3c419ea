"""The copies of the state that nodes get, and the state that the next turn loads."""

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel

from flowfn._codec import pickling
from flowfn.graph._copies import isolated


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, list[int]] = Field(init=False)
    tags: list[str] = []


class Frozen(BaseModel, frozen=True):
    inner: Open


class Secretive(BaseModel):
    _seen: list[int] = PrivateAttr(default_factory=list)


class Numbers(RootModel[list[int]]):
    pass


def mutable_parts(value):
    if isinstance(value, BaseModel):
        held = vars(value), value.model_fields_set, value.model_extra, value.__pydantic_private__
        return {id(value)}.union(*map(mutable_parts, held))
    if not isinstance(value, dict | list | set | tuple):
        return set()
    parts = value.values() if isinstance(value, dict) else value
    return set().union(*map(mutable_parts, parts), () if type(value) is tuple else [id(value)])


@pytest.mark.parametrize("copy", [isolated, lambda value: pickling.loads(pickling.dumps(value))])
def test_a_copy_is_equal_and_shares_nothing_that_can_change(copy):
    call = {"name": "add", "args": {"to": [1, {}]}, "id": "1"}
    values = [
        AIMessage("one"),
        AIMessage("two"),
        AIMessage([{"type": "text", "text": "three"}], tool_calls=[call]),
        Open(more=[1]),
        Frozen(inner=Open(tags=["a"])),
        Secretive(),
        Numbers([1]),
        {"pair": ([], {1}), "none": None, "number": 1.5, "empty": {}},
    ]
    copies = copy(values)
    assert copies == values
    assert [each.model_fields_set for each in copies[:-1]] == [
        each.model_fields_set for each in values[:-1]
    ]
    parts = [*map(mutable_parts, [*values, *copies])]
    assert len(set().union(*parts)) == sum(map(len, parts))
