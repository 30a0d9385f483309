"""Plain modules and datasets as people write them, each with a habit that once went wrong."""

import ctypes
import logging
import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np


class Rows:
    """Numbers whose last column is the target. A file of them is read from beside this module."""

    def __init__(self, split, file=None, extra=None, value=1, divide=None, trouble=None):
        rows = np.random.default_rng(0).normal(size=(141, 5))
        rows = np.loadtxt(Path(__file__).parent / file, delimiter=",") if file else rows
        order = list(range(len(rows)))
        if divide == "torch":
            import torch

            order = torch.randperm(len(rows)).tolist()
        elif divide:
            (random if divide == "python" else np.random).shuffle(order)
        self.order = order[:-41] if split == "train" else order[-41:]
        self.rows, self.extra = rows.astype(np.float32), {extra: value} if extra else {}
        self.facts, self.trouble = {"features": np.int64(4)}, trouble
        self.built_in = os.getpid()

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        if self.trouble and os.getpid() != self.built_in:
            suffer(self.trouble)
        row = self.rows[self.order[index]]
        return {"x": row[:-1], "y": row[-1], "id": self.order[index], **self.extra}


class Found(Rows):
    """Searches below this module for its files, whenever it reads, and so in workers too."""

    def __getitem__(self, index):
        files = len(list(Path(__file__).parent.rglob("*.csv")))
        return super().__getitem__(index) | {"y": np.float32(files)}


class Gappy(Rows):
    """Lacks the values of the column `extra`."""

    def __getitem__(self, index):
        return super().__getitem__(index) | dict.fromkeys(self.extra, np.float32("nan"))


def suffer(trouble):
    if trouble == "warn":
        warnings.warn(f"A planted warning at {time.time()}.", stacklevel=1)
        logging.getLogger(__name__).warning("A planted line of the log.")
    elif trouble == "memory":
        np.zeros(2**50, np.uint8)
    elif trouble == "exit":
        sys.exit(0)
    elif trouble == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif trouble == "hang":
        Path("hanging").touch()
        time.sleep(3600)
    elif trouble == "lock":
        ctypes.PyDLL(None).sleep(3600)  # Keeps the interpreter's lock.
