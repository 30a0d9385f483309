import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from averages import smoothed
from commands import toy
from folders import make_run
from twinstep.cli.main import run as main
from twinstep.report.curves import SMOOTHING, moving_average
from twinstep.results.curves import Series


def data_of(path):
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', path.read_text(), re.S)[1])


def test_a_run_writes_its_own_report(trained):
    run = trained(*toy("backend=lightning"))
    (shown,) = data_of(run.path / "report.html")["runs"]
    assert shown["status"] == "finished" and "report.html" in run.output
    assert shown["phases"] == [["warmup", 0, 4], ["main", 4, 12], ["finetune", 12, 20]]
    np.testing.assert_allclose(shown["curves"]["train/loss"]["y"], run.curve(), 1e-5)


def test_names_say_what_differs(tmp_path):
    many = {f"model.{key}": 5 for key in ("width", "hidden", "depth", "delay")}
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", many | {"tracker.name": "big"})
    make_run(tmp_path / "c", {"optimizer.lr": 1 / 3})
    for name in "de":
        make_run(tmp_path / name, {"run.experiment": "other"})
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 0
    a, b, c, d, e = (run["name"] for run in data_of(tmp_path / "page.html")["runs"])
    assert a.startswith("toy_gan model.width=8 ") and b.startswith("toy_gan big model.width=5 ")
    assert c.endswith(" optimizer.lr=0.33333 +1 more") and (d, e) == ("other (d)", "other (e)")


@pytest.mark.system
def test_a_million_steps_with_large_pictures_stay_under_ten_megabytes(tmp_path):
    run, rng = make_run(tmp_path / "run", rows=[]), np.random.default_rng(0)
    losses = rng.random(1_000_000)
    losses[654_320] = 50
    with (run / "metrics.jsonl").open("w") as file:
        file.writelines(f'{{"step": {n}, "train/loss": {x:f}}}\n' for n, x in enumerate(losses, 1))
        for step in range(0, 1_000_000, 400):
            row = {f"eval/{n}": x for n, x in enumerate(rng.random(120).tolist())}
            file.write(json.dumps({"step": step} | row) + "\n")
    noise = Image.fromarray(rng.integers(256, size=(256, 256, 3), dtype=np.uint8))
    for step in range(1, 41):
        (run / f"media/{step}").mkdir(parents=True)
        noise.save(run / f"media/{step}/noise.png", compress_level=0)
    page = tmp_path / "page.html"
    assert main(["report", str(run), "-o", str(page)]) == 0
    assert page.stat().st_size < 10_000_000
    (shown,) = (data := data_of(page))["runs"]
    curve, steps = shown["curves"]["train/loss"], [step for step, _ in shown["pictures"]["noise"]]
    assert curve["x"][np.argmax(curve["y"])] == 654_321 and curve["x"][-1] == 1_000_000
    assert {1, 40} < set(steps) and data["picturesLeftOut"] == 40 - len(steps) > 0


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=200), st.integers(4, 50))
def test_thinning_keeps_the_ends_and_the_extremes(values, most):
    steps, kept = Series(np.arange(len(values)), np.array(values)).thinned(most)
    assert len(steps) <= most and (steps[0], steps[-1]) == (0, len(values) - 1)
    assert kept.tolist() == [values[step] for step in steps]
    assert (kept.min(), kept.max()) == (min(values), max(values))


@given(
    st.lists(st.floats(-9, 9) | st.just(np.nan), min_size=1, max_size=200),
    st.integers(4, 50),
    st.sampled_from(SMOOTHING),
)
def test_a_thinned_curve_has_the_moving_average_of_every_value(values, most, keep):
    kept, _ = Series(np.arange(len(values)), np.array(values)).thinned(most)
    expected = [np.nan if np.isnan(values[n]) else smoothed(values, keep, n) for n in kept]
    np.testing.assert_allclose(moving_average(np.array(values), keep, kept), expected, atol=1e-9)


def test_damage_is_named_and_spoils_nothing_else(tmp_path, capsys):
    good = make_run(
        tmp_path / "runs/good", rows=[{"step": 1, "a": None, "b": "x"}, {"step": 2, "a": 1}]
    )
    with (good / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "a"')
    (good / "media/2").mkdir(parents=True)
    (good / "media/2/torn.png").write_bytes(b"\x89PNG")
    (make_run(tmp_path / "runs/bad") / "summary.json").write_text("{")
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path / "page.html")]) == 0
    data = data_of(tmp_path / "page.html")
    assert data["runs"][0]["curves"] == {"a": {"x": [1, 2], "y": [None, 1]}}
    assert "bad/summary.json" in data["warnings"][0] and "torn.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent"], "is not a folder"),
        (["run/media"], "is not a run"),
        (["run", "-o", "run/summary.json"], "should end in .html"),
        (["run", "-o", "run/summary.json/page.html"], "cannot be written"),
        (["run", "--where", "seed=5"], "None of the 1 runs matches"),
    ],
)
def test_bad_requests_are_refused(tmp_path, monkeypatch, capsys, arguments, said):
    monkeypatch.chdir(tmp_path)
    (make_run(tmp_path / "run") / "media").mkdir()
    assert main(["report", *arguments]) == 2 and said in capsys.readouterr().err
