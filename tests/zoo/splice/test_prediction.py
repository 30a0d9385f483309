"""Coordinates, with a predictor that calls every GT a donor and every AG an acceptor."""

import re

import numpy as np
import pytest

from twinstep import UsageError
from twinstep_zoo.splice import SpliceTransformer, prediction

LETTERS = "".join(np.random.default_rng(0).choice(list("ACGT"), 333))


class Motifs:
    facts, writes = {"window": 20}, True

    def call(self, method, batch):
        a, _, g, t = np.moveaxis(batch["sequence"], -1, 0)
        acceptor, donor = 0.75 * a[:, :-4] * g[:, 1:-3], 0.25 * g[:, 3:-1] * t[:, 4:]
        return {"probabilities": np.stack([1 - acceptor - donor, acceptor, donor], -1)}


def expected():
    """The exonic base beside each motif."""
    patterns = {
        ("donor", "250", "+"): ".(?=GT)",
        ("acceptor", "750", "+"): "(?<=AG).",
        ("donor", "250", "-"): "(?<=AC).",
        ("acceptor", "750", "-"): ".(?=CT)",
    }
    found = [
        (m.start(), *key) for key, each in patterns.items() for m in re.finditer(each, LETTERS)
    ]
    return [["s", str(at), str(at + 1), *rest] for at, *rest in sorted(found)]


@pytest.fixture
def predict(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "_BASES_PER_CALL", 60)
    (tmp_path / "in.fa").write_text(f">empty\n>s\n{LETTERS}\n")

    def call(name, inputs=("in.fa",), **settings):
        paths = [str(tmp_path / each) for each in inputs]
        SpliceTransformer(context=4, **settings).predict(Motifs(), paths, tmp_path / name)
        return [line.split("\t") for line in (tmp_path / name).read_text().splitlines()]

    return call


def test_bed_has_both_strands_in_order(predict):
    rows = predict("out.bed")
    assert sorted(rows) == sorted(expected())
    assert [row[1] for row in rows] == [row[1] for row in expected()]


@pytest.mark.parametrize(
    ("setting", "kept"),
    [({"threshold": 0.5}, "acceptor"), ({"site": "donor"}, "donor"), ({"strand": "reverse"}, "-")],
)
def test_settings_narrow_the_output(setting, kept, predict):
    assert sorted(predict("out.bed", **setting)) == sorted(r for r in expected() if kept in r)


def test_bedgraph_has_a_track_for_each_kind_and_strand(predict):
    rows = []
    for cells in predict("out.bedGraph"):
        if header := re.match(r'track type=bedGraph name="(\w+) (.)"', cells[0]):
            kind, strand = header.groups()
        else:
            rows.append([*cells[:3], kind, f"{1000 * float(cells[3]):g}", strand])
    assert rows == sorted(expected(), key=lambda row: (row[3], row[5]))


def test_a_refusal_leaves_an_earlier_output_as_it_was(predict, tmp_path):
    (tmp_path / "out.bed").write_text("earlier")
    for name, inputs, cause in [
        ("out.csv", ["in.fa"], "ends in .bed or .bedGraph"),
        ("out.bed", ["in.fa", "absent.fa"], "absent.fa cannot be read"),
        ("out.bed", ["in.fa", "in.fa"], "also has a sequence named empty"),
    ]:
        with pytest.raises(UsageError, match=cause):
            predict(name, inputs)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.fa", "out.bed"]
    assert (tmp_path / "out.bed").read_text() == "earlier"
