"""Reads how large the nodes of a SLURM partition are, and what memory a job gets unasked."""

import re
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Node:
    """Holds the most that one job can have of a node. Memory is in MiB, here and below."""

    cpus: int
    memory: int
    gpus: int


@dataclass(frozen=True)
class Partition:
    nodes: list[Node]
    counts_memory: bool
    exclusive: bool
    """Says whether every job gets whole nodes."""
    default_memory: dict[str, int]
    """Holds the default for each `CPU`, `Node` or `GPU`. With none, a job has all of the node's."""


def read_partitions(names: str | None) -> list[Partition]:
    """Returns the partitions in a list such as `a,b`, or the default one, if a cluster answers."""
    try:
        text, partitions, nodes = _show("config"), _records("partitions"), _records("nodes")
    except (OSError, subprocess.SubprocessError):
        return []
    cluster = dict(re.findall(r"^(\w+) *= (\S+)", text, re.MULTILINE))
    return [
        _partition(each, cluster, nodes)
        for each in partitions
        if (each["PartitionName"] in names.split(",") if names else each.get("Default") == "YES")
    ]


def _show(subject: str) -> str:
    command = ["scontrol", "--all", "--oneliner", "show", subject]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def _records(subject: str) -> list[dict[str, str]]:
    found = (re.findall(r"(\w+)=(\S*)", line) for line in _show(subject).splitlines())
    return [dict(reversed(pairs)) for pairs in found if pairs]  # A comment may repeat a key.


def _partition(
    own: dict[str, str], cluster: dict[str, str], nodes: list[dict[str, str]]
) -> Partition:
    most = _numbers(own, "MaxMemPer") or _numbers(cluster, "MaxMemPer")

    def node(record: dict[str, str]) -> Node:
        cpus = int(record.get("CPUEfctv") or record["CPUTot"])
        cpus = min([cpus, *_numbers(own, "MaxCPUsPerNode").values()])
        memory = int(record["RealMemory"]) - int(record.get("MemSpecLimit", 0))
        # SLURM adds cores to a job that asks for more memory than its cores may have.
        memory = min(memory, most.get("Node", memory), cpus * most.get("CPU", memory))
        counts = re.findall(r"\bgpu(?::[^:,(]+)*?:(\d+)(?=[(,]|$)", record.get("Gres", ""))
        return Node(cpus, memory, sum(map(int, counts)))

    default = _numbers(own, "DefMemPer") or _numbers(cluster, "DefMemPer")
    for record in (cluster, own):
        if found := re.search(r"DefMemPerGPU=(\d+)", record.get("JobDefaults", "")):
            default["GPU"] = int(found[1])
    selection = own.get("SelectTypeParameters", "NONE")
    selection = cluster.get("SelectTypeParameters", "") if selection == "NONE" else selection
    return Partition(
        [node(n) for n in nodes if own["PartitionName"] in n.get("Partitions", "").split(",")],
        counts_memory="MEMORY" in selection.upper(),
        exclusive=own.get("OverSubscribe") == "EXCLUSIVE",
        default_memory=default,
    )


def _numbers(record: dict[str, str], prefix: str) -> dict[str, int]:
    """Returns the limits whose keys have a prefix. Those that are `UNLIMITED` or 0 are left out."""
    limits = {k: v for k, v in record.items() if k.startswith(prefix) and v.isdigit()}
    return {key.removeprefix(prefix): int(value) for key, value in limits.items() if int(value)}
