"""Config is read as people write it, and what cannot be read gets a message."""

import json
import math
import random
import shlex

import pytest

from commands import PROJECT, toy
from twinstep import UsageError
from twinstep.cli.main import run
from twinstep.config.components import locate
from twinstep.config.composer import Composer
from twinstep.config.overrides import normalised
from twinstep.config.serialization import flatten, to_dict
from twinstep.config.validation import from_dict
from twinstep.data.plain import as_dataset
from twinstep.host import files
from twinstep.jobs.trials import make_trial
from twinstep.runs import lifecycle
from twinstep.sweeps.grid import GridSettings, expand, make_trials

TOY = "+experiment=toy"
USERS_MODULE = """
from typing import Dict, List, Optional, Tuple
SIZE = 3
class Rows:
    def __init__(self, split: str = "train", x: int = None, limit: float = float("inf"),
                 table: Dict = None, items: List = None, pair: Tuple = (1, 2),
                 maybe: Optional[Dict] = None):
        self.size = 8 if split == "train" else 2
    def __len__(self): return self.size
    def __getitem__(self, index): return {"x": index}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "experiment").mkdir()
    (tmp_path / "written_rows.py").write_text(USERS_MODULE)
    (tmp_path / "experiment/itself.yaml").write_text("# @package _global_\ndefaults: [itself]")
    (tmp_path / "experiment/scalar.yaml").write_text("# @package _global_\ndefaults: jax")


@pytest.fixture
def composer(tmp_path):
    return Composer([str(PROJECT), str(tmp_path)])


def compose(composer, *lines):
    return composer.config([normalised(line) for line in lines])


def test_text_keeps_its_spelling_and_numbers_stay_numbers(composer):
    for text in ("2024_03_16", "1.10", "007", "1e3", "true", "inf"):
        lines = f"model.note={text}", f"run.dir={text}", f"init.skip=[a,{text}]", "init_from=x"
        config = compose(composer, TOY, *lines, "seed=007")
        assert (config.model.settings["note"], config.init.skip) == (text, ("a", text))
        assert (config.run.dir.rpartition("/")[2], config.seed) == (text, 7)


def test_a_yml_file_with_a_comment_first_keeps_its_spelling(composer, tmp_path):
    text = "# Mine.\n# @package _global_\ndefaults: [toy, _self_]\nmodel: {note: 1.10, width: 1_0}"
    (tmp_path / "experiment/mine.yml").write_text(text)
    settings = compose(composer, "+experiment=mine").model.settings
    assert (settings["note"], settings["width"]) == ("1.10", 10)
    assert compose(composer, "+experiment=mine", "model.note=1.1").model.settings["note"] == "1.1"


def test_a_sweep_tells_text_apart_and_not_equal_numbers(composer):
    grid = expand([TOY, "model.note=1.1,1.10", "optimizer.lr=1e-3,0.001,2e-3"], GridSettings())
    assert [tuple(trial.varied.values()) for trial in make_trials(composer, grid)] == [
        (note, rate) for note in ("1.1", "1.10") for rate in ("0.001", "0.002")
    ]


@pytest.mark.parametrize("key", ["model.note", "run.dir"])
def test_a_command_finds_the_run_that_it_began_when_text_was_a_number(key, composer, capsys):
    begun = make_trial(composer, [TOY, f"{key}=1.1"])
    begun.run.path.mkdir(parents=True)
    lifecycle.queue(begun.config, begun.run, begun.command)
    assert make_trial(composer, [TOY, f"{key}=1.10"]).run != begun.run
    summary = json.loads(begun.run.summary_file.read_text())
    summary["format_version"] = 1
    begun.run.summary_file.write_text(json.dumps(summary))
    assert make_trial(composer, [TOY, f"{key}=1.10"]).run == begun.run
    assert "was read as a number" in capsys.readouterr().err


def test_an_ordinary_constructor_is_accepted(composer):
    lines = TOY, "dataset._target_=written_rows.Rows"
    dataset = compose(composer, *lines, "dataset.table={a:1}", "dataset.items=[1,b]").dataset
    assert dataset.settings == {
        "table": {"a": 1},
        "items": [1, "b"],
        "x": None,
        "limit": math.inf,
        "pair": (1, 2),
        "maybe": None,
    }
    data = as_dataset(dataset).open()
    assert (len(data.train), len(data.val)) == (8, 2)
    assert files.json_text([-math.inf, "Infinity"]) == '[-1e999, "Infinity"]'


def test_a_list_may_be_in_any_alphabet(composer):
    config = compose(composer, TOY, "tracker=wandb", "tracker.tags=[chat,bœuf, 猫 ,'é,a',007]")
    assert config.tracker.tags == ("chat", "bœuf", "猫", "é,a", "007")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "+experiment=mae_resnet dataset=image_folder dataset.root=. dataset.channels=4",
            "Choose from: 1, 3",
        ),
        ("model=null", "model=null chooses nothing"),
        ("run=3", "run=3 should be a group"),
        ("+experiment=scalar", "should be a list"),
        ("+experiment=itself", "includes itself"),
        ("run.dir=~nobody2/x", "user who does not exist"),
        ("--config-dir=~nobody2/x", "user who does not exist"),
        ("run.dir=" + "n" * 300, "is too long"),
        ("n" * 300 + "=1", "is too long"),
        ("model=" + "n" * 300, "does not exist"),
        ("run.experiment=" + "n" * 300, "is too long"),
        ("dataset._target_=written_rows.SIZE", "not a class or a function"),
        ("dataset._target_=written_rows.Rows dataset.split=val", "Twinstep gives it"),
        ("optimizer.lr=inf", "should be a number"),
        ("schedule.phases.main.knobs.lr=nan", "should be a number"),
    ],
    ids=lambda each: each[:40],
)
def test_a_mistake_gets_a_message(line, message, tmp_path, capsys):
    start = toy()[: 1 if "+experiment" in line else 2]
    assert run([f"--config-dir={tmp_path}", *start, *shlex.split(line)]) == 2
    assert message in capsys.readouterr().err


def test_no_override_gives_a_traceback():
    composer, draw = Composer([str(PROJECT)]), random.Random(0)
    leaves = list(flatten(to_dict(compose(composer, TOY))))
    groups = sorted({key.rpartition(".")[0] for key in leaves} - {""})
    values = "null 3 -1 0 1.5 inf nan true x é [] [1] [[a]] {} {a:1} {1:2} ??? ${x} ${ ${seed}"
    values = [*values.split(), "", "~nobody2/x", "n" * 300, "9" * 400, "os.sep", "[null]", "10%"]
    failures = []
    for _ in range(80):
        key = draw.choice(draw.choice([leaves, leaves, groups])) + draw.choice(["", "", "", ".0"])
        line = f"{draw.choice(['', '', '', '+', '~'])}{key}={draw.choice(values)}"
        try:
            make_trial(composer, [TOY, normalised(line)])
        except UsageError:
            continue
        except Exception as error:
            failures.append(f"{line[:60]}: {error!r:.100}")
    assert not failures


@pytest.mark.parametrize("target", ["shadowed.mlp.MLP", "01_model.MLP"])
def test_a_target_is_found_in_any_module_that_python_can_import(target, tmp_path, monkeypatch):
    (tmp_path / "shadowed").mkdir()
    (tmp_path / "shadowed/__init__.py").write_text("from .mlp import mlp")
    for name in ("shadowed/mlp.py", "01_model.py"):
        (tmp_path / name).write_text("class MLP: ...\ndef mlp(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert locate(target).__name__ == "MLP"


def test_a_target_is_not_taken_for_the_function_that_it_wraps(tmp_path, monkeypatch):
    source = "import functools\ndef small(): return 1\nbig = functools.wraps(small)(lambda: 2)"
    (tmp_path / "wrapped.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert locate("wrapped.big")() == 2


def test_the_order_of_a_union_decides():
    assert from_dict(list[int | str], ["1"]) == [1]
    assert from_dict(list[str | int], ["1"]) == ["1"]
