"""Callbacks that, as they are built, plant trouble in the way of rank 0's checkpoints."""

import os
import re
import signal
import threading
import time
from pathlib import Path

from twinstep.runs import checkpoints, storage

FIRST_START = not os.environ.get("SLURM_RESTART_COUNT")


class SlowDisk:
    """In a job's first start, never ends the flush of a manifest or weights whose path matches.

    If the disk `freezes`, no later flush ends either. Steps take `delay` seconds in that start.
    """

    def __init__(self, at: str, delay: float = 0.0, freezes: bool = False):
        self.delay, flush, frozen = delay * FIRST_START, os.fsync, threading.Event()

        def slow_flush(descriptor):
            path = str(Path(f"/proc/self/fd/{descriptor}").readlink())
            if frozen.is_set() or re.search(rf"{at}.*(manifest\.json|/model\.safetensors)", path):
                if freezes:
                    frozen.set()
                time.sleep(3600)
            flush(descriptor)

        if FIRST_START:
            os.fsync = slow_flush

    def __call__(self, step, metrics):
        time.sleep(self.delay)


class SlowUpload:
    """In a job's first start, never sends the manifest of a step's checkpoint."""

    def __init__(self, step: int):
        upload = storage.upload

        def slow_upload(folder, url, names):
            if url.endswith(f"/checkpoints/{step}") and "manifest.json" in names:
                time.sleep(3600)
            upload(folder, url, names)

        if FIRST_START:
            storage.upload = slow_upload

    def __call__(self, step, metrics):
        pass


class KillInUpload:
    """Kills the process once the first file of a step's checkpoint is in the bucket."""

    def __init__(self, step: int):
        upload = storage.upload

        def fatal_upload(folder, url, names):
            if url.endswith(f"/checkpoints/{step}"):
                upload(folder, url, sorted(names)[:1])
                os.kill(os.getpid(), signal.SIGKILL)
            upload(folder, url, names)

        storage.upload = fatal_upload

    def __call__(self, step, metrics):
        pass


class ListHashed:
    """Adds the path of each new file that rank 0 hashes to a list."""

    def __init__(self, file: str):
        describe = checkpoints.describe

        def listing(path):
            with Path(file).open("a") as hashed:
                print(path, file=hashed)
            return describe(path)

        checkpoints.describe = listing

    def __call__(self, step, metrics):
        pass
