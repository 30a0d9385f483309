"""A report in a real browser."""

import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from folders import make_run
from twinstep.cli.main import run as main

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]
MARKUP = """</script><b id=planted>x</b><img src=x onerror="window.planted=1"> $data &lt;"""
CAPTION = "<img src=x onerror=window.planted=1><i id=planted>"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
FIRST_PLOT = "document.querySelector('#curves .plot')"


def test_a_report_works_offline_and_keeps_text_as_text(tmp_path):
    attempts = [{"time": "2026-01-01", "first_step": step} for step in (0, 7)]
    settings = {"tracker.name": MARKUP, "tracker.notes": MARKUP, "model.note": MARKUP}
    rows = [{"step": n, "train/loss": 1 / n, MARKUP: n} for n in range(1, 21)]
    phases = {MARKUP: [0, 5], "rest": [5, 20]}
    first = make_run(tmp_path / "a", settings, rows, attempts=attempts, phases=phases)
    second = make_run(tmp_path / "b", {"optimizer.lr": 0.5, "tracker.name": "plain"})
    for step in (10, 20):
        (first / f"media/{step}").mkdir(parents=True)
        Image.new("RGB", (step, 8)).save(first / f"media/{step}/{CAPTION}.png")
    path = tmp_path / "r.html"
    assert main(["report", str(first), str(second), "-o", str(path)]) == 0

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(offline=True, viewport={"width": 1300, "height": 900})
        page.set_default_timeout(180_000)
        errors, requests = [], []
        page.on("console", lambda each: each.type == "error" and errors.append(each.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda each: requests.append(each.url))
        page.goto(path.as_uri())
        lines = page.locator("#curves .plot").first.locator(".scatterlayer .trace")
        expect(lines).to_have_count(2, timeout=180_000)
        shapes = page.evaluate(f"{FIRST_PLOT}.layout.shapes.map(s => [s.name, s.x0, s.x1])")
        assert shapes == [["phase", 0, 5], ["phase", 5, 20], ["restart", 7, 7]]

        page.locator("#curves .plot").first.hover()
        expect(page.locator("#curves .hoverlayer").first).to_contain_text(MARKUP, timeout=60_000)
        expect(page.locator("#runs tbody label").first).to_have_text(MARKUP)
        expect(page.locator("#pictures figcaption")).to_contain_text(CAPTION)
        page.locator("#pictures input").fill("0")
        expect(page.locator("#pictures img")).to_have_js_property("naturalWidth", 10)

        page.locator("#filter").fill("train/loss planted")
        page.locator("#logarithmic").check()
        page.locator("#sweep").scroll_into_view_if_needed()
        expect(page.locator("#sweep figcaption")).to_have_text(["model.note", "optimizer.lr"])
        expect(page.locator("#sweep .point")).to_have_count(4, timeout=60_000)

        page.locator("#runs tbody input").first.uncheck()
        expect(lines).to_have_count(1, timeout=60_000)
        assert page.evaluate(f"{FIRST_PLOT}.data.map(trace => trace.name)") == ["plain"]
        expect(page.locator("#pictures figure")).to_be_hidden()
        assert not page.locator("#planted").count() and not page.evaluate("window.planted")
    assert not errors
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
