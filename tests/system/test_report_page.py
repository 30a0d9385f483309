"""A report in a real browser, against `metrics.jsonl` and `runs --seeds`."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from pytest import approx

from averages import smoothed
from commands import Command, Run, toy
from folders import make_run, record
from reports import OFFLINE, Report
from twinstep.cli.main import run as main
from twinstep.config.serialization import flatten

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]
MARKUP = """</script><b id=planted>x</b><img src=x onerror="window.planted=1"> $data &lt;"""
CAPTION = "<img src=x onerror=window.planted=1><i id=planted>"
SECRET = {"TOKEN": "hunter2-0f9e8d7c"}
MAIN = ["eval_all/loss", "train/loss"]
NAMES = [f"optimizer.lr={lr} seed={seed}" for lr in (0.001, 0.01, 0.1) for seed in (0, 1)]
FAILED, DIVERGED = NAMES[3], NAMES[5]


class Sweep:
    """Three rates by two seeds, of which one run fails and one diverges."""

    def __init__(self, folder):
        arguments = toy(
            "model._target_=unlucky.Unlucky",
            "model.note=\"${oc.env:TOKEN} isn't $HOME; it's text\"",
            "backend=lightning",
            "eval.every=4",
            "checkpoint.keep_best=eval/loss",
            f"main_metrics=[{','.join(MAIN)}]",
            "optimizer.lr=0.001,0.01,0.1",
            "seed=0,1",
        )
        Command("-m", *arguments, cwd=folder, env=SECRET).wait(1)
        self.folder, (self.report,) = folder, folder.glob("runs/sweeps/*/report.html")
        found = {}
        for path in folder.glob("runs/toy/*/config.yaml"):
            config = yaml.safe_load(path.read_text())
            found[f"optimizer.lr={config['optimizer']['lr']} seed={config['seed']}"] = path.parent
        self.runs = {name: Run(found[name]) for name in NAMES}

    def logged(self, name, metric):
        return {row["step"]: row[metric] for row in self.runs[name].rows if metric in row}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return Sweep(tmp_path_factory.mktemp("a sweep"))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def browse(browser):
    opened = []

    def call(path, view="", **options):
        opened.append(Report(browser, path, view, **options))
        return opened[-1]

    yield call
    for report in opened:
        report.close()


def report_of(folder):
    assert main(["report", str(folder), "-o", str(folder / "page.html")]) == 0
    return folder / "page.html"


def shows(text, value, digits=5):
    if value is None:
        return text == "not finite"
    return float(text) == approx(value, rel=5.1 * 10**-digits)


def close(found, expected):
    return found == [each and approx(each, rel=1e-5) for each in expected]


def test_the_tables_agree_with_the_logs_and_with_runs_over_seeds(sweep, browse, capsys):
    report = browse(sweep.report)
    rows = report.rows("#runs")
    assert [row["run"] for row in rows] == NAMES == report.texts("#runs a")
    assert [row["status"] for row in rows[2:]] == ["finished", "failed", "finished", "diverged"]
    assert list(rows[0])[2:4] == MAIN == report.texts("#curves figcaption")[:2]
    for row in rows:
        for metric in MAIN:
            assert shows(row[metric], list(sweep.logged(row["run"], metric).values())[-1])

    assert main(["runs", str(sweep.folder / "runs"), "--seeds", "--json"]) == 0
    groups = json.loads(capsys.readouterr().out)
    both, failed, diverged = rows = report.rows("#seeds")
    for row, group in zip(rows, groups, strict=True):
        assert float(row["optimizer.lr"]) == group["settings"]["optimizer.lr"]
        for metric in MAIN:
            if spread := group["metrics"][metric]:
                mean, std, n = re.fullmatch(r"(\S+)(?: ± (\S+))? \(n=(\d)\)", row[metric]).groups()
                assert shows(mean, spread["mean"]) and int(n) == spread["n"]
                assert std is spread["std"] is None or shows(std, spread["std"], 2)
    last = [sweep.logged(name, MAIN[0])[20] for name in NAMES[:3]]
    assert both[MAIN[0]] == f"{np.mean(last[:2]):.5g} ± {np.std(last[:2], ddof=1):.2g} (n=2)"
    assert failed["seeds"] == "1 of 2 finished seed=1 failed"
    assert diverged["seeds"] == "2 of 2 finished seed=1 diverged"
    assert diverged[MAIN[0]] == "not finite" and groups[2]["metrics"][MAIN[0]] is None
    assert report.texts("#failures a") == [FAILED, DIVERGED]

    ((rates, means),) = report.drawn("optimizer.lr", "means")
    assert rates[:3] == [0.001, 0.01, 0.1]
    assert means[:3] == [approx(np.mean(last[:2])), approx(last[2]), None]
    assert report.drawn("optimizer.lr", "failures")[0][0] == [0.01, 0.1]
    title, (row,) = report.read_out()
    assert title == "optimizer.lr=0.1" and row.items() < diverged.items()

    single = {row.pop("metric"): list(row.values()) for row in report.rows("#single")}
    assert single["eval/examples"] == ["101"] * 6
    assert not single.keys() & set(report.texts("#curves figcaption"))


def test_short_curves_are_smoothed_and_read_out_as_logged(sweep, browse):
    report = browse(sweep.report)
    assert not report.drawn("train/loss", "smoothed")
    report.page.get_by_label("Smoothing").fill("3")
    expect(report.page.locator("#weight")).to_have_text("0.9")
    for metric in MAIN:
        lines = zip(report.drawn(metric, "logged"), report.drawn(metric, "smoothed"), strict=True)
        for name, ((steps, values), (_, smooth)) in zip(NAMES, lines, strict=True):
            logged = sweep.logged(name, metric)
            true = list(logged.values())
            assert steps == list(logged) and close(values, true)
            expected = [each and smoothed(true, 0.9, n) for n, each in enumerate(true)]
            assert close(smooth, expected)

    report.plot(MAIN[0])
    report.press("ArrowLeft")
    title, rows = report.read_out()
    assert title == "Step 16" and [row["run"] for row in rows] == NAMES
    assert [row["step"] for row in rows] == ["16", "16", "16", "12", "16", "16"]
    for row in rows:
        assert shows(row["logged"], sweep.logged(row["run"], MAIN[0])[int(row["step"])], 6)
    true = list(sweep.logged(NAMES[0], MAIN[0]).values())
    assert shows(rows[0]["smoothed"], smoothed(true, 0.9, 3), 4)
    assert report.drawn(MAIN[0], "failures")[0][0] == [12, 16]

    tick = report.plot("train/loss").locator(".xtick text", has_text="10")
    tick.scroll_into_view_if_needed()
    box = tick.bounding_box()
    report.plot("train/loss").blur()
    report.page.mouse.move(box["x"] + box["width"] / 2, box["y"] - 60)
    title, rows = report.read_out()
    assert title == "Step 10"
    assert shows(rows[0]["logged"], sweep.logged(NAMES[0], "train/loss")[10], 6)


def test_a_long_curve_is_smoothed_from_all_of_its_values(tmp_path, browse):
    values = np.where(np.arange(60_000) % 6 == 3, 6.0, 0.0)
    rows = [{"step": n, "train/loss": value} for n, value in enumerate(values.tolist())]
    report = browse(report_of(make_run(tmp_path / "run", rows=rows)), "#smoothing=0.99")
    ((steps, logged),) = report.drawn("train/loss", "logged")
    ((_, smooth),) = report.drawn("train/loss", "smoothed")
    assert len(steps) <= 2000 and logged == values[steps].tolist()
    assert np.mean(logged) == approx(3, abs=0.1) and smooth[20:] == approx(
        np.ones(len(steps) - 20), abs=0.03
    )
    report.press("ArrowLeft")
    title, (row,) = report.read_out()
    assert title == f"Step {steps[-2]}" and row["logged"] == "6"
    assert shows(row["smoothed"], smoothed(values, 0.99, steps[-2]), 4)
    assert report.texts("#curves figure p") == [f"Thinned to {len(steps):,} of 60,000 values."]


def test_a_run_gives_its_error_folder_settings_and_command(sweep, browse):
    report, run = browse(sweep.report), sweep.runs[FAILED]
    report.page.locator("#seeds").get_by_role("link", name="seed=1 failed").click()
    expect(report.page.locator("#run h2")).to_have_text(FAILED)
    assert report.copy("Error") == run.summary["error"] and "<b>shard 7" in run.summary["error"]
    assert shlex.split(report.copy("Folder")) == [str(run.path)]
    report.page.get_by_text("All settings").click()
    settings = dict(line.split("=", 1) for line in report.copy("Settings").splitlines())
    assert settings.keys() == flatten(yaml.safe_load((run.path / "config.yaml").read_text())).keys()
    assert settings["optimizer.lr"] == "0.01" and settings["model.note"].startswith("<secret:TOKEN")
    assert SECRET["TOKEN"] not in sweep.report.read_text()
    assert len(report.drawn("train/loss", "logged")) == 1

    report.page.get_by_role("link", name="All runs").click()
    report.page.locator("#runs").get_by_role("link", name=NAMES[0]).click()
    expect(report.page.locator("#run h2")).to_have_text(NAMES[0])
    best, step = min((value, step) for step, value in sweep.logged(NAMES[0], "eval/loss").items())
    assert report.texts(".tiles > div")[-1].split("\n") == [
        "best eval/loss",
        f"{best:.5g}",
        f"at step {step}",
    ]
    program, *arguments = shlex.split(report.copy("Command"))
    repeated = Command(*arguments, cwd=sweep.folder, env=SECRET).wait()
    assert program == "twinstep" and sweep.runs[NAMES[0]].path.name in repeated.output


def test_the_keyboard_is_enough_at_400_pixels_and_back_and_reload_keep_the_view(sweep, browse):
    report = browse(sweep.report, width=400)
    page, legend = report.page, report.page.locator("#legend li")

    def view():
        fields = page.locator("main :is(input, select)")
        values = fields.evaluate_all("all => all.map(each => [each.value, each.checked])")
        return values, report.texts("#runs a, #legend li, #curves figcaption")

    first = view()
    report.tab_to(page.locator("#runs").get_by_role("button", name=MAIN[0]))
    report.press("Enter")
    assert report.texts("#runs a") == [NAMES[n] for n in (4, 2, 1, 0, 3, 5)]
    report.tab_to(page.get_by_label(f"Show {NAMES[2]}"))
    report.press("Space")
    expect(legend).to_have_count(5)
    report.tab_to(page.get_by_label("Filter metrics"))
    page.keyboard.type("train/loss")
    report.press("Tab", "ArrowRight", "ArrowRight", "Tab", "Space")
    report.tab_to(plot := page.get_by_role("application", name="train/loss"))
    report.press("Home", "ArrowRight", "+")
    title, rows = report.read_out()
    assert title == "Step 2" and len(rows) == 5 and "smoothed" in rows[0]
    axes = plot.evaluate("plot => plot.layout")
    assert axes["yaxis"]["type"] == "log" and np.mean(axes["xaxis"]["range"]) == approx(2)
    assert report.texts("#curves figcaption") == ["train/loss"] and report.fits()

    chosen = view()
    report.tab_to(link := page.locator("#runs").get_by_role("link", name=FAILED), "Shift+Tab")
    report.press("Enter")
    expect(page.locator("#run h2")).to_be_focused()
    report.tab_to(page.get_by_text("All settings"))
    report.press("Enter")
    assert report.fits()
    page.go_back()
    expect(link).to_be_focused()
    assert view() == chosen != first
    page.go_forward()
    page.reload()
    report.wait()
    expect(page.locator("#run h2")).to_have_text(FAILED)
    page.go_back()
    expect(link).to_be_visible()
    assert view() == chosen
    page.evaluate("history.go(-5)")  # The typed word is one step, and so is the slider's way.
    expect(legend).to_have_count(6)
    assert view() == first


def test_experiments_stay_apart_and_hidden_runs_are_counted(tmp_path, browse):
    for experiment, loss in (("first", 1), ("second", 100)):
        for seed in range(7):
            settings = {"run.experiment": experiment, "seed": seed}
            rows = [{"step": 20, "eval/loss": loss + seed}]
            early = {"stopped_early": "It did not improve."} if seed == 6 else {}
            folder = tmp_path / experiment / str(seed)
            make_run(folder, settings, rows, metrics={"eval/loss": loss + seed}, **early)
    report = browse(report_of(tmp_path), "#run=absent")
    page = report.page
    expect(page.locator("#missing")).to_be_visible()
    means = [row["eval/loss"] for row in report.rows("#seeds")]
    assert means == ["4 ± 2.2 (n=7)", "103 ± 2.2 (n=7)"]
    expect(page.locator("#shown")).to_have_text("12 of 14 runs shown.")
    page.get_by_role("button", name="Show all").click()
    expect(page.locator("#legend li")).to_have_count(14)
    page.get_by_label("Filter runs").fill("second seed=6")
    assert report.rows("#single") == [{"metric": "eval/loss", "value": "106"}]
    assert not report.texts("#curves figure")
    page.locator("#runs").get_by_role("link", name="second seed=6").click()
    expect(page.locator("#run")).to_contain_text("It did not improve.")


def test_test_scores_have_their_steps_and_a_seed_that_failed_by_diverging_counts(tmp_path, browse):
    for seed in (0, 1):
        folder = make_run(tmp_path / str(seed), {"seed": seed}, metrics={"eval/loss": 1})
        record(folder, 8 + seed, {"test/loss": 3 + 2 * seed}, best={"metric": "eval/loss"})
    error = "The loss or its gradient was not finite 10 times in a row, up to step 12."
    for seed, ending in enumerate([{}, {"status": "failed", "error": error}]):
        settings = {"seed": seed, "optimizer.lr": 9}
        make_run(tmp_path / f"hot{seed}", settings, metrics={"eval/loss": 0.1}, **ending)
    report, name = browse(report_of(tmp_path), width=400), "recorded/test/loss"
    tested, hot = report.rows("#seeds")
    assert tested[name] == "4 ± 1.4 (n=2) at best step"
    assert (hot["seeds"], hot["eval/loss"]) == ("1 of 2 finished seed=1 diverged", "diverged")
    assert [row[name] for row in report.rows("#runs")] == ["3 at 8", "5 at 9", "", ""]
    report.page.locator("#runs a").first.click()
    expect(report.page.locator(".recorded h3")).to_contain_text("test at step 8, the best")
    assert report.rows(".recorded") == [{"metric": name, "value": "3"}] and report.fits()


def test_text_stays_text_and_phases_restarts_and_pictures_are_shown(tmp_path, browse):
    attempts = [{"time": "2026-01-01", "first_step": n, "command": MARKUP} for n in (0, 7)]
    settings = {"tracker.name": MARKUP, "tracker.notes": MARKUP, "model.note": CAPTION[:30]}
    rows = [{"step": n, "train/loss": 1 / n, MARKUP: n, "constructor": n} for n in range(1, 21)]
    phases = {MARKUP: [0, 5], "rest": [5, 20]}
    ending = {"status": "failed", "error": MARKUP}
    first = make_run(tmp_path / "a", settings, rows, attempts=attempts, phases=phases, **ending)
    make_run(tmp_path / "b", {"optimizer.lr": 0.5, "tracker.name": "plain"})
    for step in (10, 20):
        (first / f"media/{step}").mkdir(parents=True)
        Image.new("RGB", (step, 8)).save(first / f"media/{step}/{CAPTION}.png")
    report = browse(report_of(tmp_path), width=400)
    page, plot = report.page, report.plot(MARKUP)
    shapes = plot.evaluate("plot => plot.layout.shapes.map(s => [s.name, s.x0, s.x1])")
    assert shapes == [["phase", 0, 5], ["phase", 5, 20], ["restart", 7, 7]]
    expect(plot.locator(".annotation-text").first).to_have_text(MARKUP)
    assert report.read_out()[1][0]["run"].startswith(MARKUP) and report.fits()
    expect(report.plot("model.note").locator(".xtick").last).to_have_text(CAPTION[:30])

    expect(page.locator("#pictures figcaption")).to_contain_text(CAPTION)
    page.locator("#pictures input").press("ArrowLeft")
    expect(page.locator("#pictures img")).to_have_js_property("naturalWidth", 10)
    page.locator("#runs tbody input").first.uncheck()
    expect(page.locator("#pictures figure")).to_have_count(0)
    assert len(report.drawn("train/loss", "logged")) == 1

    page.locator("#runs a").first.click()
    assert report.copy("Error") == report.copy("Command") == MARKUP and report.fits()
    assert not page.locator("#planted").count() and not page.evaluate("window.planted")
