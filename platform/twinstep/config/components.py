"""Builds what the config names by a `_target_`, and the targets among its arguments.

A mapping with a `_target_` is called a node. Nodes stay plain data until they are built. Hydra's
`instantiate` is not used, because it would interpolate their text a second time.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from twinstep.config import fields
from twinstep.config.kinds import (
    builds_targets_itself,
    is_lightnings,
    is_own,
    is_written_for_hydra,
    uses_omegaconf,
)
from twinstep.config.locating import guarded, locate
from twinstep.config.mappings import Settings, as_omegaconf

__all__ = ["Component", "instantiated", "locate"]

DIRECTIVES = ("_args_", "_partial_", "_recursive_", "_convert_")
"""Lists the keys beside `_target_` that say how a node is built, and that are not arguments."""


@dataclass(frozen=True, kw_only=True)
class Component:
    """Holds a `_target_` and its arguments, which were checked against the target's signature."""

    target: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    directives: Mapping[str, Any] = field(default_factory=dict)

    def build(self, **more: Any) -> Any:
        """Calls the target. The nodes among its settings are built first, anew for each call."""
        target = locate(self.target)
        kept = [
            name
            for name in self.settings
            if is_left_as_data(target, fields.hint_of(target, name), self.directives)
        ]
        node = {"_target_": self.target, **self.directives, **self.settings}
        return _call(node, more, convert="none", kept=kept)

    @classmethod
    def schema_for(cls, target: Any) -> type["Component"]:
        """Returns the class that has Twinstep's own keys beside those of `target`."""
        return cls

    @classmethod
    def supplied_to(cls, target: Any) -> tuple[str, ...]:
        """Names the arguments of `target` that Twinstep gives it, and that are not settings."""
        return ()

    @classmethod
    def shared_with(cls, target: Any) -> tuple[str, ...]:
        """Names the keys of this class that are also given to `target`, unless they are null."""
        return ()


def is_node(value: Any) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def is_left_as_data(target: Any, hint: Any, directives: Mapping[str, Any]) -> bool:
    """Says whether a component gets the nodes in an argument unbuilt, to build them itself."""
    if "_recursive_" in directives:
        return not directives["_recursive_"]
    if is_lightnings(target) and not is_own(target):
        return False
    return fields.asks_for_data(hint) or (hint is Any and builds_targets_itself(target))


def instantiated(value: Any, /, **more: Any) -> Any:
    """Builds every node in `value`. If `value` is itself a node, `more` adds to its arguments."""
    if is_node(value):
        return _call(value, more, convert="none")
    if more:
        raise TypeError(f"{value!r} has no _target_ that could take {', '.join(more)}.")
    return _built(value, "none", mapping=dict, recursive=True)


def _call(node: Mapping[str, Any], more: dict[str, Any], convert: str, kept: Any = ()) -> Any:
    call = guarded(node["_target_"])
    convert, is_partial = node.get("_convert_", convert), node.get("_partial_", False)

    def argument(name: str, value: Any) -> Any:
        recursive = node.get("_recursive_", True) and name not in kept
        hint = fields.hint_of(call.func, name)
        form = _form(call.func, hint, value) if convert == "none" else "dict"
        built = _built(value, convert, Settings if form == "settings" else dict, recursive)
        is_group = isinstance(value, dict | list) and not (recursive and is_node(value))
        return as_omegaconf(built) if is_group and form == "omegaconf" else built

    positional = argument("_args_", node.get("_args_", ()))
    named = {
        name: argument(name, value)
        for name, value in node.items()
        if name not in ("_target_", *DIRECTIVES, *more)
        and not (is_partial and isinstance(value, str) and value == "???")
    }
    if is_partial:
        return functools.partial(call.func, *positional, **named, **more)
    return call(*positional, **named, **more)


def _form(target: Any, hint: Any, value: Any) -> Literal["dict", "settings", "omegaconf"]:
    """Chooses the type in which an argument gets its mappings."""
    if fields.is_omegaconf(hint, value):
        return "omegaconf"
    if is_own(target) or fields.is_plain_mapping(hint):
        return "dict"
    if uses_omegaconf(target) and isinstance(value, dict):  # It takes no subclass of `dict`.
        return "omegaconf" if is_written_for_hydra(target) and hint is Any else "dict"
    return "settings"


def _built(value: Any, convert: str, mapping: type, recursive: bool) -> Any:
    """Copies a value, with its mappings as `mapping` and, if `recursive`, its nodes built."""
    if recursive and is_node(value):
        return _call(value, {}, convert)
    if isinstance(value, dict):
        recursive = recursive and value.get("_recursive_", True)
        return mapping({k: _built(each, convert, mapping, recursive) for k, each in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_built(each, convert, mapping, recursive) for each in value)
    if recursive and (names := _fields_with_nodes(value)):
        built = {name: _built(getattr(value, name), convert, mapping, True) for name in names}
        return dataclasses.replace(value, **built)
    return value


def _fields_with_nodes(value: Any) -> list[str]:
    """Names the fields that hold a node to be built, if `value` is a user's group of settings."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type) or is_own(type(value)):
        return []
    return [
        each.name
        for each in fields.fields_of(type(value)).values()
        if not fields.asks_for_data(each.hint) and holds_node(getattr(value, each.name))
    ]


def holds_node(value: Any) -> bool:
    if isinstance(value, Mapping):
        return is_node(value) or any(map(holds_node, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_node, value))
    return bool(_fields_with_nodes(value))
