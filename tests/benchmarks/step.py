"""Whole steps, logging included, against loops written by hand."""

import contextlib
import itertools
import multiprocessing
import os
import tempfile

import psutil
from bare_loops import LOOPS, torch_batches, torch_module, torch_optimizer
from contest import Contender, contest, ready, take_turns
from workloads import BACKENDS, SYSTEMS, Turns, Workload, in_turns, overrides, train

from twinstep.host.gpus import visible_gpus
from twinstep.host.tuning import tune_process


def ours(words, block, world=None):
    train([*words, in_turns(block)], world)


def bare(words, block, tuned, world=None):
    if tuned:
        tune_process()
    work = Workload(words, world)
    run = LOOPS[work.config.backend.name](work, tuned)
    take_turns(lambda: run(block), block)


def of_system(system, backend):
    """Returns the overrides, and the steps of a turn."""
    block = 10 if system in ("mae_resnet", "splice") else 5
    return overrides(system, backend, f"log.every={block}"), block


def step(systems=SYSTEMS, backends=BACKENDS):
    for system in systems:
        in_torch = of_system(system, "lightning")
        Workload(in_torch[0])  # prepares the data once, and not in every contender
        works = [of_system(system, backend) for backend in backends]
        runs = [Contender(ours, *work) for work in works]
        loops = [Contender(bare, *work, True) for work in works]
        with ready(eager := Contender(bare, *in_torch, False), *runs, *loops):
            for backend, run, loop in zip(backends, runs, loops, strict=True):
                yield contest(f"step/{system}/{backend}", run, loop)
            # The turns that choose the faster backend are not those that measure it.
            at = -1 if contest("pilot", runs[0], runs[-1]).ratio > 1 else 0
            yield contest(f"best/{system}", runs[at], eager, unit=f"ms on {backends[at]}")


def noise(backends=BACKENDS):
    """Two processes of the same loop, to show what the other figures' intervals leave out."""
    for backend in backends:
        twice = (Contender(bare, *of_system("splice", backend), True) for _ in range(2))
        with ready(*twice) as both:
            yield contest(f"noise/{backend}", *both, fewest=64)


def fsdp(backends=BACKENDS):
    layout = "backend={devices:2,sharding:fsdp}", "log.every=5"
    if len(visible_gpus()) < 2:
        layout += "backend.accelerator=cpu", "model={width:512,depth:4}", "schedule.batch_size=256"
    for backend in backends:
        words, ranks = overrides("wide", backend, *layout), 2 if backend == "lightning" else None
        run = Contender(ours, words, 5, ranks=ranks)
        with ready(run, loop := Contender(bare, words, 5, True, ranks=ranks)):
            yield contest(f"fsdp/{backend}", run, loop)


def spin():
    while True:
        pass


@contextlib.contextmanager
def other_work():
    """Yields a suspended process for each core, which keeps it busy once it is resumed."""
    processes = [multiprocessing.Process(target=spin) for _ in os.sched_getaffinity(0)]
    with contextlib.ExitStack() as stack:
        for each in processes:
            each.start()
            stack.callback(each.join)
            stack.callback(each.kill)
            psutil.Process(each.pid).suspend()
        yield [psutil.Process(each.pid) for each in processes]


def busy(backends=BACKENDS):
    def while_busy():
        for each in others:
            each.resume()
        seconds = run()
        for each in others:
            each.suspend()
        return seconds

    for backend in backends:
        with (
            other_work() as others,
            ready(Contender(ours, *of_system("mae_resnet", backend))) as (run,),
        ):
            yield contest(f"busy/{backend}", while_busy, run, fewest=8)


def under_lightnings_trainer(words, block):
    """With its defaults: a progress bar, and a logger that writes every 50 steps."""
    tune_process()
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


def overhead(backends=BACKENDS, block=200):
    def added(run, loop, trainer, torch_loop):
        return run - loop, trainer - torch_loop

    in_torch = overrides("tiny", "lightning"), block
    theirs = Contender(under_lightnings_trainer, *in_torch), Contender(bare, *in_torch, True)
    with ready(*theirs):
        for backend in backends:
            work = overrides("tiny", backend), block
            with ready(Contender(ours, *work), Contender(bare, *work, True)) as both:
                yield contest(f"overhead/{backend}", *both, *theirs, pair=added)
