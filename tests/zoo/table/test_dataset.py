"""Kinds of columns, splits, and what is learnt from the training rows."""

import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from twinstep import UsageError
from twinstep.data.classes import with_trained_classes
from twinstep_zoo.table import Table

N = range(100)
X, Y = [n * 37 % 100 / 8 for n in N], ["rare" if n % 5 == 0 else "usual" for n in N]


def table(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(",".join(map(str, row)) + "\n" for row in (columns, *rows))


def sources(data):
    return data.train, data.val, data.further["test"]()


def kinds(data):
    return {column["name"]: column["kind"] for column in data.facts["columns"]}


def test_kinds_are_inferred_said_and_can_be_overridden(opened, capsys):
    text = table(
        customerId=[n // 2 for n in N],
        record=[3 * n for n in N],
        code=[f"X-{n}" for n in N],
        day=[f"2024-01-{n % 9 + 10}" for n in N],
        fold=["train", "test"] * 50,
        paid=X,
        zip=[8000 + n % 3 for n in N],
        colour=["red", "Red", "blue", "NA"] * 25,
        note=[f"the parcel {n} came late" for n in N],
        y=Y,
    )
    data = opened(text)
    assert kinds(data) == {"paid": "number", "zip": "number", "colour": "category", "note": "text"}
    assert data.facts["columns"][2]["values"][0] == "red"
    assert data.facts["text_columns"] == ["note"]
    said = capsys.readouterr().out
    assert (said.count("looks like an id"), said.count("left out")) == (3, 5)
    data = opened(
        text, numbers=("record",), categories=("zip", "code"), ignore=("paid",), max_categories=9
    )
    assert kinds(data).keys() == {"record", "code", "zip", "colour", "note"}
    assert kinds(data)["zip"] == "category"
    assert "91 rare or held-out value(s) count as unseen" in capsys.readouterr().out


def test_a_batch_is_scaled_values_flags_categories_and_words(opened, batch):
    text = table(
        c=["b", "a", "a", "new"],
        x=[1, 3, "", 6],
        t=["Up up down", "up", "", "down sideways"],
        s=["train"] * 3 + ["val"],
        y=[10, 30, 20, 20.5],
    )
    data = opened(text, split_column="s", texts=("t",))
    half = 0.5**0.5
    expected = [[-1, 0, 0, 1, half, half], [1, 0, 1, 0, 1, 0], [0, 1, 1, 0, 0, 0]]
    np.testing.assert_allclose(batch(data.train)["features"], expected, rtol=1e-6)
    assert batch(pickle.loads(pickle.dumps(data.val)))["features"].tolist() == [[4, 0, 0, 0, 0, 1]]
    assert (data.facts["task"], data.facts["target_mean"]) == ("regression", 20)
    assert data.train.labels.dtype == np.float32
    np.testing.assert_allclose(
        data.train.labels * data.facts["target_std"], [-10, 10, 0], rtol=1e-6
    )


def test_held_out_rows_change_no_fact(opened):
    def facts(x, c, t, y):
        columns = {"x": [*X, x], "c": [*Y, c], "t": [*Y, t], "y": [*X, y]}
        text = table(**columns, s=["train"] * 100 + ["val"])
        return opened(text, split_column="s", texts=("t",)).facts

    assert facts(1, "rare", "rare", 1) == facts("", "unseen", "unheard", 1e6)


@pytest.mark.parametrize(
    ("values", "task", "names"),
    [
        (["10", "9.0", "9", "-1"], "auto", ["-1", "9", "10"]),
        (["TRUE", "false", "True", "FALSE"], "auto", ["false", "true"]),
        (["soft", "none", "Hard", "none"], "auto", ["Hard", "none", "soft"]),
        (["0.5", "1.5", "0.5", "1.5"], "classes", ["0.5", "1.5"]),
        (["0.5", "1.5", "0.5", "1.5"], "auto", None),
        (["0", "1", "2", "3"], "regression", None),
    ],
)
def test_the_target_gives_the_task_and_the_classes(values, task, names, opened):
    facts = opened(table(x=X, y=values * 25), task=task).facts
    assert (facts["task"], facts.get("class_names")) == (
        "classes" if names else "regression",
        names,
    )


def test_spellings_of_missing_values_can_be_added_or_turned_off(opened):
    text = table(x=[-999, "NA", 1, 3] * 25, y=["NA", "EU", "EU", "AS", "AS"] * 20)
    facts = opened(text, missing=("-999",), val_fraction=0, test_fraction=0).facts
    assert (facts["columns"][0]["mean"], facts["class_names"]) == (2, ["AS", "EU"])
    facts = opened(text, usual_missing=False, categories=("x",)).facts
    assert facts["class_names"] == ["AS", "EU", "NA"]


def test_a_misspelt_class_is_pointed_out(opened, capsys):
    opened(table(x=X, y=[*Y[:-1], "usaul"]))
    assert re.search(r"may be mistakes: 'usaul' \(.*line 101\)", capsys.readouterr().err)


def test_a_text_column_and_a_target_are_enough(opened):
    data = opened(table(review=["good film", "bad film", "NA"] * 9, y=[1, 0, 0] * 9))
    assert data.facts["text_columns"] == ["review"]
    pairs = set(zip(data.train.cells("review"), data.train.labels.tolist(), strict=True))
    assert pairs == {("good film", 1), ("bad film", 0), ("", 0)}


def test_a_random_split_is_seeded_whole_and_keeps_the_classes_shares(opened):
    def parts(**settings):
        data = opened(table(x=X, y=Y), val_fraction=0.2, test_fraction=0.1, **settings)
        assert [each.cells("y").count("rare") for each in sources(data)] == [14, 4, 2]
        return [each.cells("x") for each in sources(data)]

    first, other, again = parts(), parts(split_seed=1), parts()
    assert first == again != other
    assert sorted(float(x) for part in first for x in part) == sorted(X)


def test_a_group_stays_in_one_split_and_is_no_input(opened):
    data = opened(table(x=X, patient=[f"p{n % 20}" for n in N], y=Y), group="patient")
    groups = [set(each.cells("patient")) for each in sources(data)]
    assert [len(each) for each in groups] == [14, 3, 3]
    assert len(set.union(*groups)) == 20
    assert kinds(data) == {"x": "number"}


def test_a_column_names_the_splits_and_skipped_rows_are_counted(opened, capsys):
    parts = ["Train"] * 60 + ["dev"] * 20 + ["TEST"] * 17 + [""] * 3
    data = opened(table(x=X, s=parts, y=["", "NA", *Y[2:]]), split_column="s")
    assert [len(each) for each in sources(data)] == [58, 20, 17]
    warned = capsys.readouterr().err
    assert "Skipped 2 of 100 rows, which have no value for dataset.target=y" in warned
    assert "Skipped 3 of 100 rows, which have no value for dataset.split_column=s" in warned


@pytest.mark.parametrize(
    ("parts", "settings", "message"),
    [
        (["train", "tset"], {"split_column": "s"}, "line 3: 'tset'"),
        (["val", "test"], {"split_column": "s"}, "No row is for training"),
        (
            ["train", "val"],
            {"split_column": "s", "val_fraction": 0.3},
            "val_fraction has no effect",
        ),
        (["a", "b"], {"group": "s"}, r"2 of 2 value\(s\) of dataset\.group=s leaves none"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(parts, settings, message, opened):
    with pytest.raises(UsageError, match=message):
        opened(table(x=X, s=parts * 50, y=Y), **settings)


def test_files_name_the_splits_and_validation_comes_out_of_training(tmp_path, capsys):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/0.csv").write_text(table(x=X[:40], y=Y[:40]))
    pq.write_table(pa.table({"y": Y[40:80], "x": X[40:80]}), tmp_path / "train/1.parquet")
    (tmp_path / "test.csv").write_text(table(x=X[80:], y=Y[80:]))
    (tmp_path / "submission.csv").write_text("id\n1\n")
    data = Table(root=str(tmp_path), target="y").open()
    assert [len(each) for each in sources(data)] == [68, 12, 20]
    assert list(map(float, sources(data)[2].cells("x"))) == X[80:]
    assert "outside train, val and test: submission.csv" in capsys.readouterr().err


def test_another_table_is_evaluated_with_the_trained_scales_and_classes(opened, batch):
    trained = opened(table(x=X, c=Y, y=["a", "b", "c", "a"] * 25))
    rows = [n for n in N if n % 4 in (1, 2) and X[n] > 6]
    columns = {"y": ["abca"[n % 4] for n in rows], "c": [Y[n] for n in rows]}
    other = opened(table(**columns, x=[X[n] for n in rows]), "other.csv")
    found = batch(with_trained_classes(other, trained.facts).val)
    expected = trained.further["all"]().read(np.array(rows)[other.val.rows], None)
    np.testing.assert_equal(found, expected)
