"""Provides the entry point of `twinstep`, `python -m twinstep` and `python -m platform`."""

import bdb
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.errors import RunError, UsageError, suggest
from twinstep.host.tuning import tune_process

COMMANDS = {
    "init": ("init", "write a small project that runs"),
    "list": ("listing", "show the experiments and config groups"),
    "plan": ("plan", "say what a run would do and need, without training"),
    "prepare": ("prepare", "build indexes and caches ahead of a job"),
    "parity": ("parity", "compare the two backends, layer by layer"),
    "runs": ("runs", "list and compare runs"),
    "report": ("report", "write runs' curves and pictures as one web page"),
    "eval": ("evaluate", "evaluate runs or exports"),
    "predict": ("predict", "apply a run or an export to your own inputs"),
    "export": ("export", "write a run's weights as an export"),
    "convert": ("convert", "turn an original release's weights into an export"),
    "cancel": ("cancel", "stop runs or sweeps, here or on SLURM"),
    "doctor": ("doctor", "check this machine, or the cluster"),
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal cannot show × or →
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns the exit status."""
    tune_process()
    try:
        return _dispatch(arguments)
    except (UsageError, RunError) as error:
        terminal.complain(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except bdb.BdbQuit:  # The user's code also runs while a command is checked.
        terminal.complain("The debugger was quit, or its input ended.")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `twinstep runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] == "help":
        terminal.say(_how_to_start())
        return 0
    first, *rest = arguments
    if first.isalpha() and first not in COMMANDS:
        raise UsageError(
            f"{first} is not a command. {suggest(first, COMMANDS)} To train: +experiment=NAME"
        )
    module, arguments = (COMMANDS[first][0], rest) if first in COMMANDS else ("train", arguments)
    return int(importlib.import_module(f"twinstep.cli.{module}").main(arguments))


def _how_to_start() -> str:
    program = "python -m platform" if Path(sys.argv[0]).parent.name == "platform" else "twinstep"
    examples = {
        "+experiment=NAME": "train, or continue (`list` has the names)",
        "+experiment=NAME backend=lightning": "the same in torch",
        "-m +experiment=NAME seed=0,1,2": "a sweep; add hydra/launcher=slurm for a cluster",
        **{name: purpose for name, (_, purpose) in COMMANDS.items()},
        "--help": "every setting",
    }
    lines = [f"  {program} {example:36} {purpose}" for example, purpose in examples.items()]
    opening = "Twinstep trains what a Hydra composition describes. To start:"
    return "\n".join([opening, "", f"  {program} +experiment=mae_resnet", "", *lines])
