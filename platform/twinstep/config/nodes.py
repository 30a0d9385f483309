"""Checks the `_target_`s nested in a component's settings, without building them."""

import difflib
import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from twinstep.config.components import DIRECTIVES, is_node
from twinstep.config.fields import fields_of, has_signature, variadic
from twinstep.config.locating import locate
from twinstep.errors import UsageError, suggest

_CONVERSIONS = ("none", "partial", "object", "all")


def check_nodes(value: Any, key: str) -> None:
    """Raises a `UsageError` for the first node in `value` that could not be built.

    Only the arguments' names are checked, since a library's annotations are no promise.
    """
    if isinstance(value, list | tuple):
        for index, each in enumerate(value):
            check_nodes(each, f"{key}.{index}")
    elif isinstance(value, Mapping):
        if is_node(value):
            _check_node(value, key)
        elif value.get("_partial_"):
            raise UsageError(f"{key}._partial_ needs a {key}._target_ beside it.")
        for name, each in value.items() if value.get("_recursive_", True) else ():
            check_nodes(each, f"{key}.{name}")


def _check_node(node: Mapping[str, Any], key: str) -> None:
    if not isinstance(name := node["_target_"], str):
        raise UsageError(f"{key}._target_={name} should look like module.Class.")
    try:
        target = locate(name)
    except UsageError as error:
        raise UsageError(f"{key}.{error}") from None
    check_directives(node, key)
    given = [each for each in node if each not in ("_target_", *DIRECTIVES)]
    blank = next((each for each in given if node[each] == "???"), None)
    if blank and not node.get("_partial_"):
        raise UsageError(f"{key}.{blank} is needed. Add {key}.{blank}=…")
    if not has_signature(target) or variadic(target):
        return
    known = {*inspect.signature(target).parameters, *(f.name for f in fields_of(target).values())}
    known -= {"args", "kwargs"} - set(fields_of(target))
    if (unknown := next((each for each in given if each not in known), None)) is not None:
        hint = suggest(str(unknown), sorted(known), f"{key}.")
        raise UsageError(f"{key}.{unknown} is not an argument of {name}. {hint}")


def check_directives(node: Mapping[str, Any], key: str) -> None:
    for flag in ("_partial_", "_recursive_"):
        if not isinstance(node.get(flag, False), bool):
            raise UsageError(f"{key}.{flag}={node[flag]} should be true or false.")
    if (convert := node.get("_convert_", "none")) not in _CONVERSIONS:
        hint = suggest(str(convert), _CONVERSIONS)
        raise UsageError(f"{key}._convert_={convert} is not known. {hint}")
    if not isinstance(node.get("_args_", []), list | tuple):
        raise UsageError(f"{key}._args_={node['_args_']} should be a list, in [brackets].")


def warn_of_typos(target: Any, extra: Collection[str], known: Collection[str]) -> None:
    """Warns of a key that goes to `**kwargs` and is spelt almost like a named argument."""
    inherited = [fields_of(base) for base in getattr(target, "__mro__", ()) if has_signature(base)]
    named = {*known, *(key for each in inherited for key in each)}
    for key in (each for each in extra if each not in named):
        if close := difflib.get_close_matches(key, sorted(named), 1, cutoff=0.8):
            warnings.warn(
                f"{key} goes to the **kwargs of {target.__qualname__}. Did you mean {close[0]}?",
                stacklevel=1,
            )
