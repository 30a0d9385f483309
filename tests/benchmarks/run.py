"""Runs the benchmarks, each in a fresh process, and writes `build/bench.json`.

Arguments choose benchmarks by name: `make bench ARGS=step`.
"""

import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
RESULTS = HERE.parents[1] / "build/bench.json"


def main(chosen):
    ratios = json.loads(RESULTS.read_text()) if chosen and RESULTS.exists() else {}
    for name in chosen or ("step", "sharded_memory"):
        for backend in ("jax", "lightning"):
            command = [sys.executable, HERE / f"{name}.py", backend]
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            for key, (ratio, remark) in json.loads(output.splitlines()[-1]).items():
                print(f"{key:36} {ratio:6.3f}  {remark}", flush=True)
                ratios[key] = ratio
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(ratios, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
