"""The toy model with a released format, and a `predict` that streams and takes ensembles."""

import contextlib
import sys
from dataclasses import dataclass

import numpy as np
from toy import Toy

from twinstep import Converted, terminal
from twinstep.weights import open_safetensors


@dataclass(frozen=True, kw_only=True)
class Guessing(Toy):
    method: str = "guess"

    ensemble_methods = ("guess",)
    streams = True

    def predict(self, predictor, inputs, output):
        x = np.loadtxt(sys.stdin if inputs == ["-"] else inputs[0], np.float32)
        guesses = predictor.call(self.method, {"x": x, "index": np.arange(len(x))})["guess"]
        terminal.say("Guessed")
        if predictor.writes:
            to_pipe = str(output) == "-"
            with contextlib.nullcontext(sys.stdout) if to_pipe else output.open("w") as file:
                np.savetxt(file, guesses)

    @classmethod
    def convert(cls, file):
        return Converted(cls(), {}, open_safetensors(file)[0])
