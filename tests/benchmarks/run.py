"""Runs the benchmarks and writes `build/bench.json`. They need a machine that does nothing else.

`build/bench.txt` gets this call's figures with their intervals and verdicts.
Arguments choose some of them: `make bench ARGS="loader step:splice,unitok fsdp:jax"`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import loader
import memory
import peers
import preparing
import saving
import sharded_memory
import starting
import step
import variants

RESULTS = Path(__file__).parents[2] / "build/bench.json"
BENCHMARKS = {
    each.__name__: each
    for each in (
        peers.peer,
        step.step,
        step.noise,
        step.overhead,
        step.fsdp,
        step.busy,
        memory.memory,
        saving.save_pause,
        loader.loader,
        starting.depth,
        starting.start,
        starting.warm_start,
        preparing.prepare,
        variants.variants,
        memory.flat_memory,
        sharded_memory.sharded_memory,
    )
}


def main(chosen):
    if unknown := [word for word in chosen if word.partition(":")[0] not in BENCHMARKS]:
        sys.exit(f"There is no benchmark {unknown[0]}. Choose from: {', '.join(BENCHMARKS)}.")
    ratios = json.loads(RESULTS.read_text()) if chosen and RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.with_suffix(".txt").write_text("")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # contenders share a GPU
    for name, *choices in (word.split(":") for word in chosen or BENCHMARKS):
        with tempfile.TemporaryDirectory(dir=RESULTS.parent) as folder:
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            # A program from the cache can run a little faster, so all are compiled afresh.
            os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/programs"
            for figure in BENCHMARKS[name](*(each.split(",") for each in choices)):
                print(figure, flush=True)
                with RESULTS.with_suffix(".txt").open("a") as lines:
                    print(figure, file=lines)
                ratios[figure.key] = figure.ratio
                RESULTS.write_text(json.dumps(ratios, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
