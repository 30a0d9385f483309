"""Implements `twinstep convert MODEL FILE -o DIR`."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.cli import options
from twinstep.config.components import Component, locate
from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.errors import UsageError
from twinstep.runs.exports import write_export
from twinstep.runs.weights import check_location


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep convert", description="Turns an original release's weights into an export."
    )
    parser.add_argument("model", metavar="MODEL", help="a name in the config group `model`")
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True)
    options.add_config_dir(parser)
    flags = parser.parse_args(arguments)
    check_location(str(flags.file), "FILE")
    kind = locate(Composer(flags.config_dir, flags.config_name).target("model", flags.model))
    if not hasattr(kind, "convert"):
        raise UsageError(f"{flags.model} has no released format to convert.")
    converted = kind.convert(flags.file)
    definition: Any = converted.definition
    model = Component(
        target=f"{type(definition).__module__}.{type(definition).__name__}",
        settings={
            each.name: getattr(definition, each.name) for each in dataclasses.fields(definition)
        },
    )
    card = {"model": to_dict(model), "facts": dict(converted.facts)}
    write_export(flags.output.absolute(), card, converted.weights, None)
    terminal.say(
        f"Converted {len(converted.weights)} tensors to {terminal.pasteable(flags.output)}"
    )
    return 0
