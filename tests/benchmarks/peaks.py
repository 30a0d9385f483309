"""`plan`'s estimates against a real trainer's bytes: `python tests/benchmarks/peaks.py [CASE…]`.

The measured peak is the state plus the most that resident memory grows during a second step, so
it leaves out the interpreter, the libraries and the compiler, as the estimate does. Linux only.
"""

import multiprocessing
import os
import sys
import tempfile
import time

from sharded_memory import PROJECT, growth

from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.contracts.ranks import World
from twinstep.experiment.needs import with_exports
from twinstep.experiment.stages import Experiment
from twinstep.jobs.trials import make_trial
from twinstep.launch.world import free_port
from twinstep.planning.dry_run import dry_run

MLP = "+experiment=toy model={width:512,hidden:2048,depth:8} dataset.train=1024"
MLP += " schedule.batch_size=512"
ATTENTION = "+experiment=splice model=splice_transformer model={width:64,context:400,blocks:4}"
CASES = {
    "mlp": MLP,
    "mlp-fsdp": f"{MLP} backend.devices=2 backend.sharding=fsdp",
    "mlp-accumulated": f"{MLP} backend.microbatches=2",
    "mae_resnet": "+experiment=mae_resnet schedule.batch_size=512",
    "splice": "+experiment=splice schedule.batch_size=512",
    "attention": ATTENTION,
    "attention-recomputed": f"{ATTENTION} backend.activation_checkpointing=true",
    "unitok": "+experiment=unitok schedule.batch_size=128",
    "merlot_reserve": "+experiment=merlot_reserve",
}


def rank_main(case, backend, world, root):
    overrides = [*CASES[case].split(), f"backend={backend}", f"run.root={root}"]
    overrides.append("backend.accelerator=cpu")
    trial = make_trial(Composer([str(PROJECT)]), overrides)
    config = with_exports(to_dict(trial.config))
    experiment = Experiment(config, world)
    timeline, trainer = experiment.timeline, experiment.trainer
    experiment.load(experiment.initial_state())
    batch = experiment.train_batches()[0]

    def step():
        return trainer.step(batch, timeline.at(timeline.steps - 1))()

    step()
    time.sleep(1)  # XLA frees its scratch memory after the results have arrived
    grown = growth(step)[0] * world.size / config.backend.total_devices
    if world.rank == 0:
        planned, state = dry_run(trial)["memory"], trainer.state_bytes()
        peak = state + planned["fixed"] + grown
        estimate = planned["peak"]
        print(
            f"{case:22} {backend:10} state × {planned['state'] / state:.4f}   peak "
            f"{estimate / 2**20:5.0f} ÷ {peak / 2**20:5.0f} MiB = {estimate / peak:.2f}",
            flush=True,
        )
    experiment.backend.gather(None)


def main(cases):
    # Makes the allocator hand back what is freed, so that the first step hides nothing.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "0"}
    spawn = multiprocessing.get_context("spawn")
    for case in cases:
        for backend in ("jax", "lightning"):
            size, port = 2 if "devices=2" in CASES[case] and backend != "jax" else 1, free_port()
            with tempfile.TemporaryDirectory() as root:
                worlds = [World(rank, size, rank, size, port=port) for rank in range(size)]
                ranks = [
                    spawn.Process(target=rank_main, args=(case, backend, w, root)) for w in worlds
                ]
                for each in ranks:
                    each.start()
                for each in ranks:
                    each.join()


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
