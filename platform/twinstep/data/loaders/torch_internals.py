"""Makes `torch.utils.data.get_worker_info` answer, which needs torch's private API."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def set_worker_info(info: dict[str, Any] | None) -> None:
    """Takes the fields `id`, `num_workers`, `seed` and `dataset`, or None for no worker."""
    if worker := sys.modules.get("torch.utils.data._utils.worker"):
        vars(worker)["_worker_info"] = info and worker.WorkerInfo(**info)


@contextlib.contextmanager
def worker_info(info: dict[str, Any] | None) -> Iterator[None]:
    set_worker_info(info)
    try:
        yield
    finally:
        set_worker_info(None)
