"""Whole steps, logging included, against loops written by hand.

A callback holds the real run after each block of steps, while the baselines have their turns.
"""

import itertools
import sys
import tempfile
import time
from dataclasses import dataclass

import numpy as np
from bare_loops import LOOPS, torch_batches, torch_module, torch_optimizer
from contest import Contender, compared, in_turns, report, take_turns
from workloads import BACKENDS, SYSTEMS, Workload, overrides, train

from twinstep.host.gpus import visible_gpus

TURNS = 21


def wait_for_device():
    if "twinstep_jax.trainer" in sys.modules:
        (jax := sys.modules["jax"]).block_until_ready(jax.live_arrays())
    elif (torch := sys.modules["torch"]).cuda.is_available():
        torch.cuda.synchronize()


@dataclass
class Turns:
    block: int

    def __post_init__(self):
        self._resumed = time.perf_counter()

    def __call__(self, step, metrics):
        if step % self.block == 0:
            wait_for_device()
            report(time.perf_counter() - self._resumed)
            self._resumed = time.perf_counter()


def ours(words, block, world=None):
    train([*words, f"+callbacks.turns={{_target_:step.Turns,block:{block}}}"], world)


def bare(words, block, tuned, world=None):
    work = Workload(words, world)
    run = LOOPS[work.config.backend.name](work, tuned)
    take_turns(lambda: run(block))


def started(system, backend):
    block = 10 if system in ("mae_resnet", "splice") else 5
    words = overrides(system, backend, f"log.every={block}")
    Workload(words)  # prepares the data once, and not three times
    baselines = [Contender(bare, words, block, tuned) for tuned in (True, False)]
    return system, block, [Contender(ours, words, block), *baselines]


def step(systems=SYSTEMS, backends=BACKENDS):
    for backend in backends:
        contests = (started(system, backend) for system in systems)
        if visible_gpus():
            # Compiling takes minutes there, and such a machine has the cores to do it all at once.
            contests = list(contests)
            for contender in (each for *_, contenders in contests for each in contenders):
                contender.wait()
        for system, block, contenders in contests:
            mine, tuned, plain = in_turns(contenders, TURNS) / block
            yield f"step/{system}/{backend}", compared(mine, tuned)
            yield f"plain/{system}/{backend}", compared(mine, plain)


LLAMAS = {
    "0.2M": ("model={vocabulary:256,width:64}", "dataset.length=32"),
    "1M": ("model={vocabulary:1024,width:128}", "dataset.length=128"),
}


def bridge(sizes=LLAMAS, block=5):
    """Times a transformers Llama on JAX, against a bare loop in eager torch."""
    for size in sizes:
        words = {
            backend: overrides("llama", backend, *LLAMAS[size], f"log.every={block}")
            for backend in BACKENDS
        }
        eager = Contender(bare, words["lightning"], block, False)
        times = in_turns([Contender(ours, words["jax"], block), eager], TURNS) / block
        yield f"bridge/{size}", compared(*times)


def fsdp(backends=BACKENDS):
    layout = "backend={devices:2,sharding:fsdp}", "log.every=5"
    if len(visible_gpus()) < 2:
        layout += "backend.accelerator=cpu", "model={width:512,depth:4}", "schedule.batch_size=256"
    for backend in backends:
        words = overrides("wide", backend, *layout)
        ranks = 2 if backend == "lightning" else None
        both = [
            Contender(ours, words, 5, ranks=ranks),
            Contender(bare, words, 5, True, ranks=ranks),
        ]
        yield f"fsdp/{backend}", compared(*in_turns(both, TURNS) / 5)


def under_lightnings_trainer(words, block):
    """With its defaults: a progress bar, and a logger that writes every 50 steps."""
    import lightning

    work = Workload(words)
    model, _, _, (update,) = torch_module(work, tuned=True)
    turns = Turns(block)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.model(batch, {})["loss"].mean())
            return loss

        def configure_optimizers(self):
            return torch_optimizer(self.model, update, tuned=True)

        def on_train_batch_end(self, *_):
            turns(self.global_step, {})

    (module := Module()).model = model
    logger = lightning.pytorch.loggers.CSVLogger(tempfile.gettempdir())
    trainer = lightning.Trainer(devices=1, logger=logger, max_epochs=1, enable_checkpointing=False)
    trainer.fit(module, itertools.cycle(torch_batches(work)))


def overhead(block=200):
    contenders = [Contender(under_lightnings_trainer, overrides("tiny", "lightning"), block)]
    for words in (overrides("tiny", backend) for backend in BACKENDS):
        contenders += [Contender(ours, words, block), Contender(bare, words, block, True)]
    trainer, *times = in_turns(contenders, TURNS) / block
    for backend, mine, loop in zip(BACKENDS, times[::2], times[1::2], strict=True):
        figure = compared(mine - loop, trainer - times[-1])
        remark = f"{figure.remark}, on a step of {1e3 * np.median(loop):.2f} ms"
        yield f"overhead/{backend}", figure._replace(remark=remark)
