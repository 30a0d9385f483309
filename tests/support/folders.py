"""Run folders made from the stored one of format 1, without training."""

import json

import yaml

from commands import CHECKOUT
from twinstep.runs.evaluated import record_evaluation
from twinstep.runs.folder import RunFolder

STORED = CHECKOUT / "tests/formats/1/jax"


def make_run(folder, settings=None, rows=None, **summary):
    """`settings` are by dotted key. `rows` are those of `metrics.jsonl`."""
    config = yaml.load((STORED / "config.yaml").read_text(), yaml.CSafeLoader)
    for key, value in ({"run.dir": None} | (settings or {})).items():
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            section = section[parent]
        section[last] = value
    stored = json.loads((STORED / "summary.json").read_text())
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False))
    finished = {"status": "finished", "step": 20}
    (folder / "summary.json").write_text(json.dumps(stored | finished | summary))
    with (folder / "metrics.jsonl").open("w") as file:
        if rows is None:
            file.write((STORED / "metrics.jsonl").read_text())
        file.writelines(json.dumps(row) + "\n" for row in rows or ())
    return folder


def record(folder, step, metrics, split="test", best=None, overrides=()):
    """Does what `eval --split` does with its results."""
    fields = {"split": split, "step": step, "best": best, "overrides": list(overrides)}
    return record_evaluation(RunFolder(folder), fields | {"metrics": metrics})
