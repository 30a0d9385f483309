"""Reading a table to predict on, and writing the predictions."""

import csv

import numpy as np
import pytest

from twinstep import UsageError
from twinstep_zoo.table import read_features
from twinstep_zoo.table.definition import TableMlp
from twinstep_zoo.table.prediction import check_output, read_cells, write_predictions

TRAINING = "x,c,y\n" + "1,a,no\n3,é,yes\n" * 2
WHOLE = {"val_fraction": 0, "test_fraction": 0}


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_new_rows_may_be_saved_otherwise_and_have_unseen_categories(opened, tmp_path, capsys):
    facts = opened(TRAINING, **WHOLE).facts
    (path := tmp_path / "new.csv").write_text("Title\nC;more;X\nA;?;2,5\nz;?;\n")
    assert read_features(path, facts).tolist() == [[0.5, 1, 0], [0, 0, 0]]
    assert "does not know: c in 1 row(s)" in capsys.readouterr().err
    path.write_text("c,z\na,1\n")
    with pytest.raises(UsageError, match=r"no column 'x', which the model reads\. It has: c, z"):
        read_features(path, facts)


@pytest.mark.parametrize("encoding", ["mac-roman", "utf-8"])
def test_the_encoding_named_in_training_serves_files_that_are_not_unicode(
    encoding, opened, tmp_path
):
    facts = opened(TRAINING.encode("mac-roman"), encoding="mac-roman", **WHOLE).facts
    (path := tmp_path / "new.csv").write_text("x,c\n2,é\n", encoding)
    assert read_features(path, facts).tolist() == [[0, 0, 1]]


def test_cells_are_read_by_the_names_asked_for(tmp_path):
    (path := tmp_path / "new.csv").write_text("id,Review Text\n1,fine\n2,NA\n")
    assert read_cells(path, ["review_text"]) == {"id": ["1", "2"], "review_text": ["fine", ""]}


def test_classes_are_written_by_name_and_formulas_stay_text(tmp_path):
    inputs = {"class": ["=1+1", "-2.5"], "@x": ["+a", "b"]}
    logits = np.log([[0.25, 0.75], [0.9, 0.1]])
    write_predictions(path := tmp_path / "o.csv", inputs, logits, {"class_names": ["-1", "=b"]})
    assert rows(path) == [
        ["class", "'@x", "predicted_class", "probability", "probability_-1", "probability_=b"],
        ["'=1+1", "'+a", "'=b", "0.750000", "0.250000", "0.750000"],
        ["-2.5", "b", "-1", "0.900000", "0.900000", "0.100000"],
    ]


def test_values_are_written_in_the_targets_units(tmp_path):
    facts = {"task": "regression", "target_mean": 1e9, "target_std": 2.0}
    write_predictions(path := tmp_path / "o.csv", {}, np.float32([[-0.125]]), facts)
    assert rows(path) == [["prediction"], ["999999999.75000"]]


def test_an_output_that_is_no_csv_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"ends in \.csv"):
        check_output(tmp_path / "out.xlsx")


def test_init_from_warns_if_the_categories_have_other_places(capsys):
    then, now = ({"columns": [{"values": v}]} for v in (["paris", "rome"], ["rome", "paris"]))
    TableMlp().check_origin({"facts": then}, then)
    assert not capsys.readouterr().err
    TableMlp().check_origin({"facts": then}, now)
    assert "scales or categories" in " ".join(capsys.readouterr().err.split())
