"""Chooses the cores and memory that a SLURM job asks for, where the user has not."""

import functools
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from twinstep import terminal
from twinstep.contracts.backend_config import BackendConfig
from twinstep.host.partitions import Node, Partition, read_partitions

_CORES_PER_DEVICE = 2
"""Gives each device a core that launches its steps, and one for collectives and checkpoints."""
_MEMORY = {"mem", "mem-per-cpu", "mem-per-gpu"}
_SELECTORS = {"constraint", "nodelist", "exclude", "gres", "reservation"}
_OPTION_BY_VARIABLE = {
    "SBATCH_PARTITION": "partition",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
}


@dataclass(frozen=True)
class _Job:
    """Holds a job's options and its partitions, which are unknown if no cluster answers."""

    backend: BackendConfig
    options: dict[str, Any]
    partitions: list[Partition]

    @property
    def gpus(self) -> int:
        asks = "gpu" in str(self.options.get("gres")) or any("gpus" in key for key in self.options)
        return self.backend.devices if asks else 0

    @property
    def nodes(self) -> list[Node]:
        nodes = [node for each in self.partitions for node in each.nodes]
        return [node for node in nodes if node.gpus >= self.gpus] or nodes

    @property
    def leaves_memory_open(self) -> bool:
        counted = all(each.counts_memory for each in self.partitions)
        return counted and _MEMORY.isdisjoint(self.options)

    def most(self, sizes: list[int]) -> int:
        """Returns the largest of the nodes' sizes that enough of them have."""
        # SLURM alone knows which nodes a selector leaves, so then the job must fit them all.
        enough = self.backend.nodes if _SELECTORS.isdisjoint(self.options) else len(sizes)
        return min(sorted(sizes, reverse=True)[:enough], default=sys.maxsize)

    def cores_on(self, node: Node) -> int:
        """Returns how many cores the job can have, if each brings `mem_per_cpu` along."""
        text = str(self.options.get("mem-per-cpu")).upper()
        if not (size := re.fullmatch(r"([1-9]\d*)([KMGT]?)B?", text)):
            return node.cpus
        each = int(size[1]) * 1024.0 ** ("KMGT".index(size[2] or "M") - 1)
        return min(node.cpus, int(node.memory // each))

    def unasked_memory(self, cores: int) -> float:
        """Returns the MiB that the job would get on a node if it asked for none."""

        def share(partition: Partition) -> float:
            default, held = partition.default_memory, cores
            if partition.exclusive or "exclusive" in self.options:
                held = max((node.cpus for node in partition.nodes), default=cores)
            if self.gpus and "GPU" in default:
                return self.gpus * default["GPU"]
            return held * default["CPU"] if "CPU" in default else default.get("Node", math.inf)

        return min(map(share, self.partitions), default=0)


class Resources:
    """Asks the cluster about each partition once, and gives each warning once."""

    def __init__(self) -> None:
        self._partitions = functools.cache(read_partitions)
        self._warn = functools.cache(terminal.warn)

    def complete(
        self,
        parameters: dict[str, Any],
        backend: BackendConfig,
        workers: int,
        needed_bytes: Callable[[], int],
    ) -> dict[str, Any]:
        """Adds cores and memory to submitit's parameters, and calls `needed_bytes` only if due."""
        options = _options(parameters)
        job = _Job(backend, options, self._partitions(options.get("partition")))
        added: dict[str, Any] = {}
        if "cpus-per-gpu" in options:
            cores = int(options["cpus-per-gpu"]) * backend.devices
        else:
            cpus = int(options.get("cpus-per-task") or self._cpus_per_task(job, workers))
            cores = cpus * backend.processes_per_node
            # Since SLURM 22.05, srun does not inherit the job's CPUs per task.
            srun_args = [f"--cpus-per-task={cpus}", *parameters["srun_args"]]
            added = {"cpus_per_task": cpus, "srun_args": srun_args}
        if job.leaves_memory_open and (unasked := job.unasked_memory(cores)) < math.inf:
            added["mem"] = f"{self._memory(job, cores, needed_bytes(), unasked):.0f}M"
        return parameters | added

    def _cpus_per_task(self, job: _Job, workers: int) -> int:
        tasks = job.backend.processes_per_node
        devices = job.backend.devices // tasks
        room = job.most([job.cores_on(node) // tasks for node in job.nodes])
        if workers and room < devices + workers:
            self._warn(
                f"The nodes have {room} core(s) for each task, which is too few for {devices} "
                f"device(s) and dataset.workers={workers}. Use fewer workers."
            )
        return max(1, min(_CORES_PER_DEVICE * devices + workers, room))

    def _memory(self, job: _Job, cores: int, needed_bytes: int, unasked: float) -> float:
        nodes = [node for node in job.nodes if node.cpus >= cores] or job.nodes
        needed, room = 1024 * math.ceil(needed_bytes / 2**30), job.most([n.memory for n in nodes])
        if needed > room:
            self._warn(
                f"A job may need {needed / 1024:.0f} GiB on each node, and gets the "
                f"{room / 1024:.0f} GiB that they have. Use fewer dataset.workers, or shard over "
                "more nodes. hydra.launcher.mem_gb sets the memory outright."
            )
        # The estimate knows nothing of a dataset in memory, so it never lowers the usual share.
        return min(max(needed, unasked), room)


def _options(parameters: dict[str, Any]) -> dict[str, Any]:
    """Returns all that SLURM will be told, by the names of `sbatch`'s options."""
    step = dict(each.lstrip("-").partition("=")[::2] for each in parameters["srun_args"])
    given = parameters | parameters["additional_parameters"]
    return {
        **{key: step[key] for key in (*_MEMORY, "cpus-per-task") if key in step},
        **{key.replace("_", "-"): value for key, value in given.items() if value is not None},
        **{key: os.environ[n] for n, key in _OPTION_BY_VARIABLE.items() if os.environ.get(n)},
    }
