"""Writes `reference.md` from the docstrings of the public modules. `make docs` runs it."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

CHECKOUT = Path(__file__).resolve().parents[1]
PAGE = CHECKOUT / "docs/reference.md"
CORE = "caching callbacks datasets errors files images settings shards terminal weights"
BACKEND = "attention", "collectives", "gradients", "layers", "modules"
MODULES = [
    "twinstep",
    *(f"twinstep.{name}" for name in CORE.split()),
    *(f"twinstep_jax.{name}" for name in (*BACKEND, "norms")),
    *(f"twinstep_lightning.{name}" for name in (*BACKEND, "pretrained")),
    "twinstep_bridge",
]
SPECIAL = "__call__", "__getitem__", "__len__"
OPENING = """# API reference

These modules are public: a program that is written against them keeps working in later releases.
The page is generated from their docstrings by `make docs`.
"""

Member = griffe.Object | griffe.Alias


def page() -> str:
    """Returns the page's text. Raises `ValueError` for a public name without a docstring."""
    roots = [CHECKOUT / "platform", CHECKOUT / "backends"]
    loader = griffe.GriffeLoader(search_paths=roots, allow_inspection=False)
    for package in ("twinstep", "twinstep_jax", "twinstep_lightning", "twinstep_bridge"):
        loader.load(package)
    modules = [loader.modules_collection[name] for name in MODULES]
    contents = "".join(f"- [`{name}`](#{name.replace('.', '')})\n" for name in MODULES)
    return "\n".join([OPENING, contents, *(part for each in modules for part in _section(each))])


def _section(module: griffe.Module) -> Iterator[str]:
    yield f"## {module.path}\n\n{_docstring(module)}\n"
    for name in map(str, module.exports or ()):
        member = module[name]
        yield f"### {name}\n\n`{_signature(member)}`\n\n{_docstring(member)}\n"
        if member.is_class and (items := [_item(each) for each in _members(member)]):
            yield "".join(items)


def _members(kind: Member) -> list[Member]:
    """Lists a class's public members, with those of its bases that have no entry of their own."""
    found: dict[str, Member] = {}
    for each in (kind, *itertools.takewhile(lambda base: not _is_exported(base), kind.mro())):
        found |= {name: member for name, member in each.members.items() if name not in found}
    return [member for member in found.values() if _is_public(member)]


def _is_public(member: Member) -> bool:
    declared = member.docstring or member.is_function or member.annotation is not None
    return bool(declared) and (member.name in SPECIAL or not member.name.startswith("_"))


def _is_exported(kind: Member) -> bool:
    modules = (kind.modules_collection[name] for name in MODULES)
    return any(kind.name in (module.exports or ()) for module in modules)


def _item(member: Member) -> str:
    text = re.sub(r"\s*\n\s*", " ", member.docstring.value) if member.docstring else ""
    return f"- `{_signature(member)}`  \n  {text}\n" if text else f"- `{_signature(member)}`\n"


def _docstring(member: Member) -> str:
    if not member.docstring:
        raise ValueError(f"{member.path} is public, and needs a docstring.")
    return member.docstring.value


def _signature(member: Member) -> str:
    if member.is_function:
        return re.sub(r"\((self|cls)(, )?", "(", member.signature(return_type=True))
    if member.is_class:
        # A dataclass's `__init__` has no line of its own, and its fields are listed instead.
        if (init := member.members.get("__init__")) and init.lineno:
            return _signature(init).replace("__init__", f"class {member.name}").split(" ->")[0]
        bases = ", ".join(map(str, member.bases))
        return f"class {member.name}({bases})" if bases else f"class {member.name}"
    annotation = f": {member.annotation}" if member.annotation else ""
    has_default = member.value is not None and member.lineno not in _lines_of_init(member.parent)
    return member.name + annotation + (f" = {member.value}" if has_default else "")


def _lines_of_init(owner: Member) -> range:
    init = owner.members.get("__init__")
    return range(init.lineno, init.endlineno + 1) if init and init.lineno else range(0)


if __name__ == "__main__":
    PAGE.write_text(page())
