"""List every public name and signature. `python -m tests.compatibility.public_api` pins them."""

import ast
import dataclasses
import importlib
import inspect
import textwrap
import typing
from pathlib import Path

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "flowfn",
    "flowfn.testing",
    "flowfn.graph",
    "flowfn.ui",
    "flowfn.evals",
    "flowfn.agents",
    "flowfn.agents.chat_agent_executor",
    "flowfn.agents.interrupt",
    "flowfn.agents.middleware",
    "flowfn.agents.structured_output",
    "flowfn.integrations.openai_agents",
    "flowfn.integrations.pydantic_ai",
]
PLAIN = (bool, int, float, str, type(None))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("flowfn")


def options_of(function, parameter):
    """The keywords behind `**options: Unpack[Options]`."""
    text = str(parameter.annotation)
    options = function.__globals__.get(text.removeprefix("Unpack[").removesuffix("]"))
    return sorted(options.__annotations__) if typing.is_typeddict(options) else []


def signature_of(function):
    """Without annotations, whose text differs between versions of Python."""
    parameters, options = [], []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and type(default) not in PLAIN:
            default = ...
        if parameter.kind is parameter.VAR_KEYWORD and inspect.isfunction(function):
            options = options_of(inspect.unwrap(function), parameter)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    text = str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    return f"{text} [{', '.join(options)}]" if options else text


def set_by_init(cls):
    init = vars(cls).get("__init__")
    if not inspect.isfunction(init) or dataclasses.is_dataclass(cls) or not is_ours(init):
        return set()
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
    targets = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return {target.attr for target in targets if ast.unparse(target.value) == "self"}


def class_lines(name, cls):
    ours = [base for base in cls.__mro__ if is_ours(base)]
    if issubclass(cls, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in cls.__bases__)}"
    else:
        yield name
    members = {key for base in ours for key in [*vars(base), *vars(base).get("_fields", ())]}
    members |= {key for base in ours for key in inspect.get_annotations(base)}
    members |= {key for base in ours for key in set_by_init(base)}
    for key in sorted(members):
        member = inspect.getattr_static(cls, key, None)
        function = getattr(member, "__func__", member)
        is_written = inspect.isfunction(function) and is_ours(function)
        if key == "__init__" and is_written and not dataclasses.is_dataclass(cls):
            yield f"{name}{signature_of(function)}"
        elif not key.startswith("_"):
            yield f"{name}.{key}{signature_of(function) if is_written else ''}"


def command_lines():
    from flowfn._cli import flowfn as cli

    for name, command in sorted(cli.commands.items()):
        options = [option for parameter in command.params for option in parameter.opts]
        yield f"$ flowfn {name} {' '.join(options)}"


def public_lines():
    for module in map(importlib.import_module, MODULES):
        for key in sorted(module.__all__):
            name, thing = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(thing) and is_ours(thing):
                yield from class_lines(name, thing)
            else:
                yield name + (signature_of(thing) if inspect.isfunction(thing) else "")
    yield from command_lines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_lines()))
