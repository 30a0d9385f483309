"""What each of four ranks holds of a 50M-parameter model under fsdp, with AdamW and an EMA.

Peaks are the most that any rank's resident memory grew, as a share of the unsharded state. A rank's
own shard is 0.25, and so is one whole copy of the parameters. Linux only.
"""

import json
import math
import multiprocessing
import tempfile
from pathlib import Path

from contest import resident
from figures import Figure

from twinstep.config.composer import Composer
from twinstep.contracts.backend import connect, read_state
from twinstep.contracts.ranks import World
from twinstep.experiment.stages import Experiment
from twinstep.launch.world import free_port

RANKS = 4
PROJECT = Path(__file__).parents[1] / "support/project"


def growth(action):
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, result = resident("VmRSS"), action()
    return resident("VmHWM") - before, result


def rank_main(backend, world, folder, restoring):
    def configured(*size):
        layout = f"backend={{devices:{RANKS},processes:{RANKS},sharding:fsdp,accelerator:cpu}}"
        return Composer([str(PROJECT)]).config(
            ["+experiment=toy", f"backend={backend}", layout, *size]
        )

    def loaded(config, stored=None):
        experiment = Experiment(config, world, devices)
        experiment.load(stored or experiment.initial_state())
        return experiment.trainer

    def saved(trainer, name):
        saving = trainer.save(folder / name)
        saving.wait()
        devices.gather(None)
        return saving.layout

    large = configured("model={width:1024,hidden:1024,depth:24}")
    devices = connect(large.backend, world)
    saved(loaded(configured()), f"tiny-{restoring}")  # so that late imports count as no growth
    if restoring:
        stored = read_state(backend, folder / "large", json.loads((folder / "layout").read_text()))
        found = {"restore_peak": growth(lambda: loaded(large, stored))[0]}
    else:
        peak, trainer = growth(lambda: loaded(large))
        saving, layout = growth(lambda: saved(trainer, "large"))
        found = {"state_per_rank": trainer.state_bytes(), "startup_peak": peak}
        found["save_peak"] = trainer.state_bytes() + saving
        found["whole"] = 16 * sum(map(math.prod, trainer.module_spec.parameters.values()))
    everyone = devices.gather(found)
    if world.rank == 0:
        if not restoring:
            (folder / "layout").write_text(json.dumps(layout))
        most = {key: max(each[key] for each in everyone) for key in found}
        (folder / f"found-{restoring}").write_text(json.dumps(most))


def measured(backend):
    found, spawn = {}, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for restoring in (False, True):
            port = free_port()
            worlds = [World(rank, RANKS, rank, RANKS, port=port) for rank in range(RANKS)]
            ranks = [
                spawn.Process(target=rank_main, args=(backend, w, Path(folder), restoring))
                for w in worlds
            ]
            for each in ranks:
                each.start()
            for each in ranks:
                each.join()
            found |= json.loads(Path(folder, f"found-{restoring}").read_text())
    whole = found.pop("whole")
    for key, size in found.items():
        yield Figure(f"{key}/{backend}", size / whole, f"{size / 1e6:.0f} ÷ {whole / 1e6:.0f} MB")


def sharded_memory():
    for backend in ("jax", "lightning"):
        yield from measured(backend)
