"""A model and a dataset that call `breakpoint()`."""

import time

import stranger
import stranger_torch


class Net(stranger_torch.Net):
    def forward(self, batch, knobs):
        if self.steps == 5 and self.training:
            answer = 6 * 7  # noqa: F841
            breakpoint()
        return super().forward(batch, knobs)


class Rows(stranger.Rows):
    """Reads slowly, and so in a thread. No fingerprint reads the example that stops."""

    def __getitem__(self, index):
        time.sleep(1e-3)
        if index == 50:
            answer = 6 * 7  # noqa: F841
            breakpoint()
        return super().__getitem__(index)


def other_debugger():
    print("The other debugger was called.")
