"""Chooses this rank's device and connects the ranks."""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import World, check_devices
from twinstep.contracts.trainer import Trainer
from twinstep.host.tuning import keep_freed_memory
from twinstep_lightning import products
from twinstep_lightning.nans import NanFinder
from twinstep_lightning.placement import Placement
from twinstep_lightning.trainer import LightningTrainer


class LightningBackend:
    notices: Sequence[str] = ()

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        on_gpu = placement.device.type == "cuda"
        self.accelerator = "gpu" if on_gpu else "cpu"
        self.device_name = torch.cuda.get_device_name(placement.device) if on_gpu else "cpu"
        self._host_group = dist.new_group(backend="gloo") if placement.ranks > 1 else None

    def gather(self, value: Any) -> list[Any]:
        texts = [json.dumps(value)] * self.placement.ranks
        if self._host_group:
            dist.all_gather_object(texts, texts[0], self._host_group)
        return [json.loads(text) for text in texts]

    def count_devices(self, numbers: int) -> int:
        ones = torch.ones(numbers, device=self.placement.device)
        if self.placement.ranks > 1:
            dist.all_reduce(ones)
        return int(ones.min())

    def peak_memory(self) -> int | None:
        on_gpu = self.accelerator == "gpu"
        return torch.cuda.max_memory_allocated(self.placement.device) if on_gpu else None

    @contextlib.contextmanager
    def tracing(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(folder / "steps.pt.trace.json.gz"))

    def trainer(self, spec: TrainerSpec) -> Trainer:
        if not spec.finds_nans:
            return LightningTrainer(spec, self.placement)
        # The operations inside a compiled step cannot be watched.
        eager = replace(spec, backend=replace(spec.backend, compile=False))
        return cast(Trainer, NanFinder(LightningTrainer(eager, self.placement), self.gather))


def connect(settings: BackendConfig, world: World) -> LightningBackend:
    """Configures torch, joins the other ranks, and returns a backend on this rank's device."""
    device = _choose_device(settings, world)
    _choose_kernels(settings, device.type == "cuda")
    if device.type == "cpu":
        keep_freed_memory(settings)
        if products.is_quicker():
            products.use_onednn()
    if world.size == 1:
        return LightningBackend(Placement(device))
    from twinstep_lightning.fabric import launched

    fabric = launched(settings, world, device)
    return LightningBackend(Placement(device, world.rank, world.size, fabric))


def _choose_device(settings: BackendConfig, world: World) -> torch.device:
    gpus = torch.cuda.device_count() if settings.accelerator != "cpu" else 0
    if settings.accelerator != "gpu" and not gpus:
        return torch.device("cpu")
    build = "" if torch.backends.cuda.is_built() else f"torch {torch.__version__} has no CUDA"
    check_devices(settings, world.gpus_on_node(gpus), "gpu", build)
    device = torch.device("cuda", *world.own_gpus(1, gpus))
    torch.cuda.set_device(device)
    _set_in_new_threads(device)
    return device


def _set_in_new_threads(device: torch.device) -> None:
    """Makes `device` current in each thread that starts from now on, also in those of libraries.

    CUDA's current device belongs to a thread and starts as GPU 0, so every rank's readers and
    writers would open a context there. The profiling hook is Python's only one for new threads.
    """
    process, profiler = os.getpid(), threading.getprofile()

    def at_first_call(*_: object) -> None:
        sys.setprofile(profiler)
        if os.getpid() == process:  # A forked child cannot use CUDA.
            torch.cuda.set_device(device)

    if device.index:
        threading.setprofile(at_first_call)


def _choose_kernels(settings: BackendConfig, on_gpu: bool) -> None:
    repeatable = not on_gpu if settings.deterministic is None else settings.deterministic
    if settings.compile or on_gpu:  # A model may also compile parts of itself.
        torch.use_deterministic_algorithms(repeatable)
    else:  # This leaves out the compiler's choice of GPU kernels, and the second to import it.
        torch.set_deterministic_debug_mode("error" if repeatable else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if on_gpu:
        rounded = settings.precision != "fp32"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = rounded
        # Timing the kernels picks the fastest, and not always the same one.
        torch.backends.cudnn.benchmark = not repeatable
        if repeatable:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
