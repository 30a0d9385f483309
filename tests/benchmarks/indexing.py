"""How the time and memory of indexing grow with the number of files.

python tests/benchmarks/indexing.py [--files 100000 1000000] [--scratch FOLDER]

Each start is a process of its own. Python's start-up and imports are not counted.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from twinstep import terminal
from twinstep.data.images.folder import ImageFolder

FILES_IN_A_CLASS = 1000


def fill(root, files):
    """With hard links, which take no space, to ten pictures in each class."""
    for number in range(files // FILES_IN_A_CLASS):
        folder = root / f"n{number:08}"
        folder.mkdir(parents=True)
        paths = [folder / f"{folder.name}_{each}.JPEG" for each in range(FILES_IN_A_CLASS)]
        for path in paths[:10]:
            Image.new("RGB", (8, 8)).save(path)
        for each, path in enumerate(paths[10:]):
            os.link(paths[each % 10], path)


def peak_megabytes():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1000


def start(scratch):
    dataset = ImageFolder(root=str(scratch / "pictures"), cache=str(scratch / "cache"))
    before = np.array([time.perf_counter(), time.process_time(), peak_megabytes()])
    dataset.open()
    return np.array([time.perf_counter(), time.process_time(), peak_megabytes()]) - before


def measure(files, where):
    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir=where) as scratch,
        ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool,
    ):
        fill(Path(scratch, "pictures"), files)
        starts = pool.map(start, [Path(scratch)] * 2)
        return [(files, number, *cost.round(3)) for number, cost in enumerate(starts, 1)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--files", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--scratch", help="a folder on the file system to measure")
    flags = parser.parse_args()
    rows = [row for files in flags.files for row in measure(files, flags.scratch)]
    terminal.table(["files", "start", "seconds", "CPU seconds", "added memory, MB"], rows)
