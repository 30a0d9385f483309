"""Callbacks that, as they are built, plant trouble in the way of rank 0's checkpoints."""

import os
import re
import signal
import time
from pathlib import Path

from twinstep.runs import storage


class SlowDisk:
    """In a job's first start, never ends the flush of a manifest or weights whose path matches."""

    def __init__(self, at: str, delay: float = 0.0):
        first_start, flush = not os.environ.get("SLURM_RESTART_COUNT"), os.fsync
        self.delay = delay * first_start

        def slow_flush(descriptor):
            path = str(Path(f"/proc/self/fd/{descriptor}").readlink())
            if first_start and re.search(rf"{at}.*(manifest\.json|/model\.safetensors)", path):
                time.sleep(3600)
            flush(descriptor)

        os.fsync = slow_flush

    def __call__(self, step, metrics):
        time.sleep(self.delay)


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
