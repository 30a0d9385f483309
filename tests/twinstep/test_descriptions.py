"""Every config key is described where it is declared."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
import typing

import yaml

from commands import CHECKOUT
from twinstep.config.components import Component, locate
from twinstep.config.schema import Config
from twinstep.sweeps.cluster import SlurmSettings
from twinstep.sweeps.grid import GridSettings
from twinstep.sweeps.local import LocalSettings
from twinstep.sweeps.search import SearchSettings


def described(kind):
    """The fields that a docstring follows, in the class or in one that it extends."""
    for each in filter(dataclasses.is_dataclass, kind.__mro__):
        body = ast.parse(textwrap.dedent(inspect.getsource(each))).body[0].body
        for line, following in itertools.pairwise(body):
            if isinstance(line, ast.AnnAssign) and isinstance(following, ast.Expr):
                yield line.target.id


def groups_in(hint):
    if dataclasses.is_dataclass(hint):
        return [hint]
    return [group for part in typing.get_args(hint) for group in groups_in(part)]


def undescribed(kind):
    if hasattr(kind, "from_setting"):  # written as one value, and not as keys
        return
    hints, known = typing.get_type_hints(kind), set(described(kind))
    for field in dataclasses.fields(kind):
        groups = groups_in(hints[field.name])
        is_key = field.name not in Component.__dataclass_fields__ or not issubclass(kind, Component)
        if is_key and field.name not in known and not groups:
            yield f"{kind.__name__}.{field.name}"
        for group in groups:
            yield from undescribed(group)


def test_every_key_has_a_description():
    files = [*CHECKOUT.glob("conf/model/*.yaml"), *CHECKOUT.glob("conf/dataset/*.yaml")]
    targets = {yaml.safe_load(file.read_text()).get("_target_") for file in files} - {None}
    assert len(targets) > 15
    kinds = [
        Config,
        SlurmSettings,
        LocalSettings,
        GridSettings,
        SearchSettings,
        *map(locate, targets),
    ]
    assert not sorted({name for kind in kinds for name in undescribed(kind)})
