"""Values stored by one process and loaded by another, whose code may have changed."""

import sys
import textwrap
import types

import pytest

from flowfn._codec.codec import Codec
from flowfn._model.errors import SerializationError

SCRIPT = """
    import dataclasses, pathlib, sys
    from flowfn._codec.codec import Codec
    from flowfn._codec.format1.fingerprint import fingerprint

    @dataclasses.dataclass
    class Order:
        item: str

    def version():
        return "first"

    def local():
        @dataclasses.dataclass
        class Local:
            n: int
            note: str = "none"
        return Local(1)

    def store():
        value = [Order("book"), version, lambda: Order(version()), local()]
        pathlib.Path("value").write_bytes(Codec().dump(value))

    def load():
        order, function, closure, record = Codec().load(pathlib.Path("value").read_bytes())
        assert type(order) is Order and function is version and type(closure()) is Order
        assert fingerprint(record) == fingerprint(local())
        print(closure().item)

    if __name__ == "__main__":
        globals()[sys.argv[1]]()
"""
EDITED = SCRIPT.replace("first", "second")


@pytest.mark.parametrize(
    ("store", "load"),
    [
        (["jobs.py", "store"], ["jobs.py", "load"]),
        (["jobs.py", "store"], ["renamed.py", "load"]),
        (["jobs.py", "store"], ["-c", "import jobs; Order = 1; jobs.load()"]),
        (["-c", "import jobs; jobs.store()"], ["jobs.py", "load"]),
        (["app/jobs.py", "store"], ["-c", "import app.jobs; app.jobs.load()"]),
        (["-c", "import app.jobs; app.jobs.store()"], ["-m", "app.jobs", "load"]),
    ],
)
def test_a_script_finds_its_classes_however_it_is_run(python, store, load):
    names = ["jobs.py", "renamed.py", "app/jobs.py"]
    python(*store, files=dict.fromkeys(names, SCRIPT))
    assert python(*load, files=dict.fromkeys(names, EDITED)) == "second"


def test_importing_the_codec_imports_nothing_optional(python):
    source = """
        import sys
        import flowfn._codec.calls, flowfn._codec.codec, flowfn._codec.answers.schema
        optional = {"attr", "cloudpickle", "numpy", "pandas", "pydantic", "sqlalchemy"}
        print(sorted(optional & set(sys.modules)))
    """
    assert python("check.py", files={"check.py": source}) == "[]"


@pytest.fixture
def define(monkeypatch):
    """Define the module `shop` anew, as a deployment would."""

    def run(source):
        module = types.ModuleType("shop")
        monkeypatch.setitem(sys.modules, "shop", module)
        exec("import attrs, dataclasses, pydantic\n" + textwrap.dedent(source), vars(module))
        return module

    return run


every_library = pytest.mark.parametrize(
    ("header", "factory"),
    [
        ("@dataclasses.dataclass\nclass Order:", "dataclasses.field(default_factory=list)"),
        (
            "@dataclasses.dataclass(frozen=True, slots=True)\nclass Order:",
            "dataclasses.field(default_factory=list)",
        ),
        ("@attrs.frozen\nclass Order:", "attrs.Factory(lambda self: [], takes_self=True)"),
        ("class Order(pydantic.BaseModel):", "pydantic.Field(default_factory=list)"),
        ("@pydantic.dataclasses.dataclass\nclass Order:", "pydantic.Field(default_factory=list)"),
    ],
    ids=["dataclass", "slots", "attrs", "pydantic", "pydantic dataclass"],
)


@every_library
def test_fields_may_come_and_go(define, header, factory):
    data = Codec().dump(define(f"{header}\n old: int\n item: str").Order(old=1, item="a"))
    shop = define(f"{header}\n item: str\n qty: int = 1\n tags: list = {factory}")
    assert Codec().load(data) == shop.Order(item="a", qty=1, tags=[])


@every_library
def test_a_new_field_needs_a_default(define, header, factory):
    data = Codec().dump(define(f"{header}\n item: str").Order(item="a"))
    define(f"{header}\n item: str\n qty: int")
    with pytest.raises(SerializationError, match=r"Order has no field 'qty'.*give the field a"):
        Codec().load(data)


def test_a_new_private_attribute_gets_its_default(define):
    header = "class Order(pydantic.BaseModel):\n item: str"
    data = Codec().dump(define(header).Order(item="a"))
    define(header + "\n _seen: int = 3")
    assert Codec().load(data)._seen == 3


def test_a_renamed_class_is_named_and_an_alias_helps(define):
    data = Codec().dump([define("class Order: pass").Order()])
    shop = define("class Purchase: pass")
    with pytest.raises(SerializationError, match=r"^the stored value needs shop\.Order"):
        Codec().load(data)
    shop.Order = shop.Purchase
    assert type(Codec().load(data)[0]) is shop.Purchase
