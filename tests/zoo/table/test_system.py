"""The preset's commands, and its accuracy beside scikit-learn's."""

import csv
import re
import shutil

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from commands import train
from twinstep_zoo.table import Table

PRESET = "+experiment=table"


def write(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def predicted(path, column):
    with path.open(newline="") as file:
        return np.array([row[column] for row in csv.DictReader(file)])


@pytest.fixture
def homes(tmp_path):
    rows = [(n, n % 10, "xyz"[n % 3], 5000 + 100 * (n % 10) + 300 * (n % 3)) for n in range(150)]
    path = write(tmp_path / "homes.csv", ["id", "size", "town", "price"], rows)
    return f"dataset.root={path}", "dataset.target=price", "dataset.task=regression"


@pytest.mark.system
def test_both_backends_learn_alike_and_a_moved_export_predicts(homes, twinstep, tmp_path):
    jax, torch = (train(tmp_path / b, PRESET, *homes, f"backend={b}") for b in ("jax", "lightning"))
    rmse = torch.summary["metrics"]["eval/rmse"]
    assert rmse < 40
    assert jax.summary["metrics"]["eval/rmse"] == pytest.approx(rmse, rel=0.05)
    assert torch.output.count("looks like an id") == 1
    assert re.search(r"examples +22\n", twinstep("eval", "lightning", "--split", "test"))
    assert "parameters" in twinstep("plan", PRESET, *homes)

    shutil.move(tmp_path / "jax/export", tmp_path / "moved")
    shutil.rmtree(tmp_path / "jax")
    (tmp_path / "homes.csv").unlink()
    write(tmp_path / "new.csv", ["town", "size"], [("z", 4), ("x", 7), ("=new", 5)])
    twinstep("predict", "moved", "new.csv", "-o", "out.csv")
    prices = predicted(tmp_path / "out.csv", "prediction").astype(float)
    np.testing.assert_allclose(prices[:2], [6000, 5700], atol=80)
    assert predicted(tmp_path / "out.csv", "town")[2] == "'=new"


@pytest.mark.system
def test_a_users_network_takes_the_batches(tmp_path):
    network = "{_target_:torch.nn.Linear,_args_:[30,2]}"
    run = train(tmp_path / "run", PRESET, "model=supervised", f"model.network={network}")
    assert run.summary["metrics"]["eval/accuracy"] > 0.9


@pytest.mark.system
def test_a_stray_word_stops_the_command_before_training(homes, twinstep, tmp_path):
    with (tmp_path / "homes.csv").open("a") as file:
        file.write("150,big,x,5000\n")
    output = twinstep(PRESET, *homes, expect=2)
    assert "line 152: 'big'" in output
    assert "Traceback" not in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.learn
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
def test_the_preset_comes_within_two_points_of_scikit_learn(load, twinstep, tmp_path):
    x, y = load(return_X_y=True)
    header = [*(f"x{n}" for n in range(x.shape[1])), "y"]
    path = write(tmp_path / "t.csv", header, np.column_stack([x, y]).tolist())
    is_train = np.isin(np.arange(len(y)), Table(root=str(path), target="y").open().train.rows)
    theirs = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    expected = theirs.fit(x[is_train], y[is_train]).score(x[~is_train], y[~is_train])

    train(tmp_path / "run", PRESET, f"dataset.root={path}", "dataset.target=y")
    twinstep("predict", "run", "t.csv", "-o", "out.csv")
    is_right = predicted(tmp_path / "out.csv", "class").astype(int) == y
    assert is_right[~is_train].mean() > expected - 0.02
