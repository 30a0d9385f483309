"""Implements `twinstep convert MODEL FILE -o DIR [model.KEY=VALUE…]`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.cli import options
from twinstep.config.composer import Composer
from twinstep.inference.converting import convert


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "twinstep convert", description="Turns an original release's weights into an export."
    )
    parser.add_argument("model", metavar="MODEL", help="a name in the config group `model`")
    parser.add_argument("file", metavar="FILE", help="a file, a folder or hf://owner/repo[/path]")
    meaning = "a setting that the weights do not tell, as model.KEY=VALUE"
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help=meaning)
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True)
    options.add_config_dir(parser)
    flags = parser.parse_intermixed_args(arguments)
    composer = Composer(flags.config_dir, flags.config_name)
    count = convert(composer, flags.model, flags.file, flags.overrides, flags.output.absolute())
    terminal.say(f"Converted {count} tensors to {terminal.pasteable(flags.output)}")
    return 0
