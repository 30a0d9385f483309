"""What the benchmarks train: each system's last phase, on a few batches that are in memory."""

import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from contest import report

from twinstep.config.composer import Composer
from twinstep.data.batches import Share, TrainBatches
from twinstep.experiment.stages import Experiment
from twinstep.host.gpus import visible_gpus
from twinstep.host.tuning import tune_process
from twinstep.jobs.foreground import join, train_here

PROJECT = Path(__file__).parent / "project"
SYSTEMS = "mae_resnet", "splice", "unitok", "infinity", "merlot_reserve"
BACKENDS = "jax", "lightning"
HELD = 8

_LAST_PHASE = {
    "mae_resnet": "schedule.phases={warmup:{length:0},pretrain:{length:0},finetune:{length:rest}}",
    "unitok": "schedule.phases={warmup:{length:0},alone:{length:0},ramp:{length:0}}",
    # Any weights will do for the frozen tokenizer.
    "infinity": "model={_target_:models.UntrainedInfinity,tokenizer_from:null}",
    # Neither Optax nor torch has the published optimizer for a baseline to use.
    "merlot_reserve": "optimizer={name:adamw,bias_correction:true}",
}
_ON_A_GPU = {
    "mae_resnet": "model={base_channels:128,layers:[2,2,2,2]} schedule.batch_size=512",
    "splice": "model={width:128,context:2000} dataset.window=1000 schedule.batch_size=32",
    "unitok": "model={widths:[64,128,384],depth:12,heads:6} dataset.image_size=128",
    "infinity": "model={width:512,depth:12,heads:8} dataset.image_size=64",
    "merlot_reserve": "model={hidden_size:768,joint_num_layers:12} schedule.batch_size=64",
    "wide": "schedule.batch_size=4096",
}


def overrides(experiment, backend, *more):
    sized = _ON_A_GPU.get(experiment, "") if visible_gpus() else ""
    own = f"{_LAST_PHASE.get(experiment, '')} {sized}".split()
    return [
        f"+experiment={experiment}",
        f"backend={backend}",
        "schedule.steps=1000000",
        *own,
        *more,
    ]


class Workload(Experiment):
    def __init__(self, words, world=None):
        super().__init__(Composer([str(PROJECT)]).config(words), world)
        share = Share(self.config.schedule.batch_size, self.world.rank, self.world.size)
        batches = replace(self.train_batches(), share=share)
        self.batches = [batches[step] for step in range(HELD)]


def train(words, world=None):
    """The whole product, but for reading data: it is given the baselines' few batches."""
    read, held = TrainBatches.__getitem__, []

    def from_memory(batches, step):
        held[:] = held or [read(batches, each) for each in range(HELD)]
        return held[step % HELD]

    TrainBatches.__getitem__ = from_memory
    tune_process()  # as the command does
    folder = Path(tempfile.gettempdir(), str(world.port if world else os.getpid()))
    config = Composer([str(PROJECT)]).config([*words, f"run.dir={folder}"])
    join(config, "", world) if world else train_here(config, "")


def wait_for_device():
    if "twinstep_jax.trainer" in sys.modules:
        (jax := sys.modules["jax"]).block_until_ready(jax.live_arrays())
    elif (torch := sys.modules["torch"]).cuda.is_available():
        torch.cuda.synchronize()


@dataclass
class Turns:
    """Holds a run after each block of steps, while the other contenders have their turns."""

    block: int

    def __post_init__(self):
        self._resumed = time.perf_counter()

    def __call__(self, step, metrics):
        if step % self.block == 0:
            wait_for_device()
            report((time.perf_counter() - self._resumed) / self.block)
            self._resumed = time.perf_counter()


def in_turns(block):
    return f"+callbacks.turns={{_target_:workloads.Turns,block:{block}}}"
