"""Classes and functions that exist only in `__main__` train through the Python API."""

import json
import subprocess
import sys
import types

import pytest

import twinstep as api
from commands import PROJECT
from twinstep import UsageError
from twinstep.config.stored import check_trusted
from twinstep.host.notebook import Parcel

CELL = """
import numpy as np, torch
SCALE, TABLE, UNUSED = 2, {"rows": np.arange(3), "mean": torch.ones(2, dtype=torch.bfloat16)}, 0
def helper(x, power=1):
    return [SCALE * x for _ in TABLE]
class Base:
    size = 4
class Net(Base):
    def __init__(self):
        super().__init__()
    @property
    def value(self):
        return helper(Net.size + 10)
"""


@pytest.fixture
def run_cell(monkeypatch):
    """Runs code in a new `__main__`, as after a restart of the kernel."""

    def call(code, file="<cell>"):
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(compile(code, file, "exec"), vars(main))
        return main

    return call


def test_the_fingerprint_follows_what_the_code_does(run_cell):
    def fingerprint(*arguments):
        run_cell(*arguments)
        return Parcel(["__main__.Net"]).fingerprint

    first = fingerprint(CELL)
    assert fingerprint("# moved\n" + CELL.replace("}, 0", "}, 1"), "<another>") == first
    edits = {
        "= 2,": "= 3,",
        "arange(3)": "arange(1, 4)",
        "ones": "zeros",
        "power=1": "power=2",
        "SCALE * x": "SCALE + x",
        "size = 4": "size = 5",
        "+ 10": "+ 11",
    }
    found = {fingerprint(CELL.replace(old, new)) for old, new in edits.items()}
    assert len(found - {first}) == len(edits)


def test_what_cannot_be_sent_is_refused_with_the_way_out(run_cell):
    main = run_cell(
        CELL + "import threading\nSCALE = threading.Lock()\nOld = Net\nclass Net(Old): ..."
    )
    with pytest.raises(UsageError, match="inside the class"), Parcel(["__main__.Net"]).sent():
        pass
    with pytest.raises(UsageError, match="takes a class or a function, not a Net"):
        api.train(model=main.Net())
    with pytest.raises(UsageError, match="latest definition"):
        api.train(model=main.Old)


def test_a_stored_config_may_name_only_what_the_notebook_itself_defines(run_cell):
    run_cell(CELL + "import shutil\nfrom shutil import rmtree")
    check_trusted("__main__.Net", (), ())
    for target in ("__main__.rmtree", "__main__.shutil.rmtree"):
        with pytest.raises(UsageError):
            check_trusted(target, (), ())


@pytest.mark.system
def test_a_script_trains_its_own_classes_on_ranks_and_workers(twinstep, tmp_path):
    def script(*arguments):
        command = [sys.executable, PROJECT / "as_notebook.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout, *json.loads(done.stdout.splitlines()[-1])

    output, folder, logged, loaded = script("1", "backend.devices=2", "dataset.workers=1")
    assert "Announcing step 4" in output and loaded == pytest.approx(logged, 1e-5)
    output, again, *_ = script("1")
    assert again == folder and "nothing left to do" in output
    _, changed, other, loaded = script("2")
    assert changed != folder and other != logged and loaded == pytest.approx(other, 1e-5)
    assert "move it to a module" in twinstep("eval", folder, expect=2)


def test_several_config_folders_and_a_config_name_are_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\nbackend: {devices: 3}")
    with pytest.raises(UsageError, match="batch_size=16 does not divide among 3 devices"):
        api.train("+experiment=toy", config_dir=[PROJECT, tmp_path], config_name="mine")
