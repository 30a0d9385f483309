"""Reads how many bytes a device sends from the text of a compiled program."""

import math
import re
from collections import Counter

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\("
)
_CALLED = re.compile(r"(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")


def bytes_sent(program: str, devices: int) -> Counter[str]:
    """Returns the bytes that one device sends in each kind of collective, if all run as rings.

    A loop counts once for each turn, or just once if its length is not known.
    """
    computations = _COMPUTATION.findall(program)
    sent: dict[str, Counter[str]] = {}
    for _, name, body in computations:  # A computation is printed before those that call it.
        own = sent.setdefault(name, Counter())
        for line in body.splitlines():
            if found := _COLLECTIVE.search(line):
                result, kind = found.groups()
                own[kind] += round(_bytes(result) * _share(kind, _group_size(line, devices)))
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line))):
                own.update({k: n * int(turns[1] if turns else 1) for k, n in sent[called].items()})
    return next(+sent[name] for entry, name, _ in computations if entry)


def _bytes(shapes: str) -> int:
    arrays = [(int(bits or 8), sizes.split(",")) for bits, sizes in _ARRAY.findall(shapes)]
    return sum(bits * math.prod(int(n) for n in sizes if n) for bits, sizes in arrays) // 8


def _share(kind: str, peers: int) -> float:
    """Returns how many times its result a collective makes each device send."""
    if kind == "collective-permute":
        return 1
    return (peers - 1) / peers * {"all-reduce": 2, "reduce-scatter": peers}.get(kind, 1)


def _group_size(line: str, devices: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    if named := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return devices
