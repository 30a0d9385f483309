"""How long the loop stands still for a 1 GB checkpoint."""

from contest import Contender, contest, ready, report, timed
from workloads import BACKENDS, overrides, train

from twinstep.training.loop import Loop


def instead_of_fit(loop, batches):
    """Reports the pause for a save, and the time until that save is whole."""
    while True:
        for _ in range(2):
            loop._train(loop.timeline.at(loop.step), batches)
        loop.monitor.catch_up()
        pause = timed(loop._save)
        report((pause, pause + timed(loop.saver.wait)))


def ours(words):
    Loop.fit = instead_of_fit
    train(words)


def save_pause(backends=BACKENDS):
    for backend in backends:
        words, key = overrides("wide", backend, "model.depth=30"), f"save_pause/{backend}"
        with ready(Contender(ours, words), warmup=0) as (run,):
            yield contest(key, run, unit="s", scale=1, fewest=10)
