"""A whole step of `+experiment=mae_resnet`, logging included ÷ a bare loop's.

A callback pauses the real run after each block of steps and runs a block of the bare loop, so
that both meet the same machine.
"""

import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from bare_loops import jax_loop, torch_loop

from twinstep.cli.main import run
from twinstep.config.composer import Composer

BLOCK, BLOCKS, WARMUP = 20, 30, 2
ours, bare = [], []


def wait_for_device(backend):
    if backend == "jax":
        import jax

        jax.block_until_ready(jax.live_arrays())
    elif (torch := sys.modules["torch"]).cuda.is_available():
        torch.cuda.synchronize()


@dataclass
class Interleave:
    backend: str

    def __post_init__(self):
        self._loop, self._resumed = None, time.perf_counter()

    def __call__(self, step, metrics):
        if step % BLOCK:
            return
        wait_for_device(self.backend)
        ours.append(time.perf_counter() - self._resumed)
        if not self._loop:
            config = Composer().config(["+experiment=mae_resnet"])
            make = jax_loop if self.backend == "jax" else torch_loop
            self._loop = make(config, config.model.build(), config.dataset.build().open())
        started = time.perf_counter()
        self._loop(BLOCK)
        self._resumed = time.perf_counter()
        bare.append(self._resumed - started)


def main(backend):
    with tempfile.TemporaryDirectory() as folder:
        steps = BLOCK * (BLOCKS + WARMUP) + BLOCK // 2
        arguments = [
            "+experiment=mae_resnet",
            f"backend={backend}",
            f"run.dir={Path(folder, 'run')}",
        ]
        arguments += ["schedule.steps=100000", f"run.stop_at={steps}"]
        assert (
            run(
                [*arguments, f"+callbacks.bench={{_target_:__main__.Interleave,backend:{backend}}}"]
            )
            == 0
        )
    mine, theirs = np.array(ours[WARMUP:]), np.array(bare[WARMUP:])
    low, high = np.quantile(mine / theirs, [0.25, 0.75])
    milliseconds = 1e3 * np.median(theirs) / BLOCK
    remark = f"quartiles {low:.3f}–{high:.3f}; a bare step takes {milliseconds:.1f} ms"
    print(json.dumps({f"step/mae_resnet/{backend}": [np.median(mine) / np.median(theirs), remark]}))


if __name__ == "__main__":
    main(sys.argv[1])
