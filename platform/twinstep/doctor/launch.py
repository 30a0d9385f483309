"""Starts the doctor's ranks as a run's would be started, and collects their findings."""

import json
import math
import os
import tempfile
import time
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.config.serialization import to_dict
from twinstep.config.validation import from_dict
from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals
from twinstep.doctor import checks
from twinstep.doctor.examination import examine
from twinstep.doctor.findings import Finding, Setup, failed, show
from twinstep.host import files, slurm
from twinstep.launch import world as worlds
from twinstep.launch.capture import captured
from twinstep.launch.process import ProcessSpec, name_of, thread_share
from twinstep.runs.folder import RunFolder
from twinstep.sweeps.cluster import SlurmSettings, check_cluster, sbatch
from twinstep.sweeps.host_memory import host_bytes
from twinstep.sweeps.resources import Resources

_GRACE_SECONDS = 15.0
"""Gives the other ranks time to write their findings once one has failed."""
_OF_ALL = "all.json"


def among_peers(setup: Setup, place: World) -> list[Finding]:
    """Examines one of the ranks that torchrun or srun started, and shows what it alone knows."""
    setup = replace(setup, backend=worlds.fitted(setup.backend, place))
    with Signals() as signals, captured(None, visible=True, errors=False):
        findings, of_all = examine(setup, place, signals, show)
    if place.rank > 0 and of_all:
        return []  # A failing exit would make the launcher end rank 0 before it has spoken.
    show(findings)
    return findings


def on_this_machine(setup: Setup) -> list[Finding]:
    worlds.check_one_machine(setup.backend)
    folder = Path(tempfile.mkdtemp(prefix="twinstep-doctor-"))
    size, port, ranks = setup.backend.processes_per_node, worlds.free_port(), []
    try:
        for rank in range(size):
            world = asdict(World(rank, size, rank, size, port=port))
            spec = replace(_spec(setup, folder, world), parent=os.getpid())
            ranks.append(spec.start(thread_share(size)))
        deadline = math.inf
        while None in (codes := [each.poll() for each in ranks]) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(0.05)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    return _collect(folder, [])


def on_slurm(setup: Setup, settings: SlurmSettings, workers: int) -> list[Finding]:
    backend, root = setup.backend, Path(setup.run.root)
    check_cluster(root)
    checks.writable("run.root", root, "run.root")
    gpus = settings.wants_gpus(backend)
    parameters = settings.for_submitit(backend, gpus) | {"job_name": settings.name or "doctor"}
    parameters = Resources().complete(
        parameters, backend, workers, lambda: host_bytes(backend, workers, gpus)
    )
    made = files.make_folder(root)
    folder = Path(tempfile.mkdtemp(prefix=".doctor-", dir=root))
    try:
        (job,) = sbatch([_spec(setup, folder, None)], parameters, folder / "slurm")
    except BaseException:
        files.remove(folder)
        files.remove_if_empty(made)
        raise
    terminal.say(f"Waiting for job {job}.")
    began = time.monotonic()
    try:
        while job in slurm.queued_jobs():
            time.sleep(min(30.0, 1 + (time.monotonic() - began) / 60))
    except BaseException:
        slurm.cancel([job])
        raise
    ran = Finding("slurm", "ok", f"Job {job} ran on {backend.nodes} node(s).")
    findings = _collect(folder, [ran])
    files.remove_if_empty(made)
    return findings


def _spec(setup: Setup, folder: Path, world: dict[str, Any] | None) -> ProcessSpec:
    # A tracker's notes and a run's other keys may hold secrets, which no job's file should.
    tracker = {key: getattr(setup.tracker, key) for key in ("wandb", "tensorboard", "mode")}
    values = {
        "backend": to_dict(setup.backend),
        "checkpoint": {"dir": setup.checkpoint.dir},
        "tracker": tracker,
        "run": {"root": setup.run.root},
    }
    return ProcessSpec(name_of(examined_rank), str(folder), {"values": values, "world": world})


def examined_rank(
    folder: RunFolder, signals: Signals, values: dict[str, Any], world: dict[str, Any] | None
) -> int:
    """Examines a rank that the doctor started, and leaves its findings in the folder."""
    place = World(**world) if world else worlds.detect() or World()

    def report(findings: list[Finding], name: str = f"rank-{place.rank}.json") -> None:
        files.write_json(folder.path / name, [astuple(each) for each in findings])

    with captured(folder.logs / f"rank-{place.rank}.log", visible=False):
        findings, of_all = examine(from_dict(Setup, values), place, signals, report)
    if not of_all:
        report(findings)
        return 1  # SLURM then ends the ranks that wait for this one.
    if place.rank == 0:
        report(findings, _OF_ALL)
    return 0


def _collect(folder: Path, if_any: list[Finding]) -> list[Finding]:
    """Reads the ranks' findings, and removes the folder unless its logs may explain a failure."""
    left = sorted(folder.glob("*.json"))
    findings = [Finding(*each) for path in left for each in json.loads(path.read_text("utf-8"))]
    findings = if_any + findings if left else []
    if folder / _OF_ALL not in left and not failed(findings):
        text = (
            "A rank crashed or never started, and its log says why. On a cluster, run.root and "
            "this Python environment must be on every node."
        )
        findings.append(Finding("ranks", "FAIL", text))
    show(findings)
    if failed(findings):
        terminal.say(f"The logs are in {terminal.pasteable(folder)}")
    else:
        files.remove(folder)
    return findings
