"""Runs the commands in the manual's `sh` and `python` blocks, shortened, page by page.

`RUN` is the page's latest run. A command that needs a cluster or a published dataset is planned,
and one that needs a released file must get as far as missing it.
"""

import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import twinstep
from commands import CHECKOUT, Command
from films import write_subtitled
from pictures import noise_folder
from twinstep_zoo import splice

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
SHORT = "schedule.steps=10", "schedule.batch_size=4", "eval.samples=8"
SHORTER = {
    "+experiment=infinity": "needs.tokenizer.overrides=['schedule.steps=10','eval.samples=8']",
    "hydra/sweeper=optuna": "hydra.sweeper.n_trials=1",
}
NEEDS_MORE = re.compile(r"=slurm|=[A-Z]{4,}\b")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^(?:twinstep|python -m platform) (.*)$", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def furnish(folder):
    for picture in noise_folder(folder / "pictures").rglob("*.png"):
        picture.with_suffix(".txt").write_text(f"a {picture.parent.name}")
    for name in ("talk.mp4", "b.mkv", "val/c.webm"):
        write_subtitled(folder / "videos" / name, 12, fps=1)
    fly = Path(splice.__file__).with_name("data") / "fly"
    shutil.copy(fly / "chr2R.2M-7M.fa.gz", folder / "genome.fa.gz")
    shutil.copy(fly / "scipio.gff.gz", folder / "genes.gtf.gz")
    (folder / "sequences.fa").write_text(">one\n" + "ACGGTAAG" * 20)


def shortened(words):
    compiles = not any(word.startswith("backend=") for word in words)
    more = [SHORTER[word] for word in words if word in SHORTER]
    return [*words, *SHORT, *more, *["backend=lightning"] * compiles]


def filled_in(word, folder):
    runs = sorted(folder.glob("runs/*/*/export"), key=os.path.getmtime, reverse=True)
    return re.sub(r"\bRUN(\d?)\b", lambda found: str(runs[int(found[1] or 1) - 1].parent), word)


@pytest.mark.system
@pytest.mark.parametrize(
    "page",
    [each for each in PAGES if commands(each) and each.stem not in ("tutorial", "lightning")],
    ids=os.path.basename,
)
def test_the_commands_of_a_page_work(page, tmp_path, monkeypatch):
    furnish(tmp_path)
    for words in commands(page):
        trains = words[0].startswith(("+", "-m"))
        absent = words[0] == "convert" or NEEDS_MORE.search(" ".join(words))
        if words[0] == "doctor" and absent:
            continue  # test_doctor.py runs it on the local cluster.
        if words[0] == "parity":
            words += ["--steps=1", "schedule.batch_size=2"]
        elif trains:
            words = ["plan", *words] if absent else shortened(words)
        if any("RUN" in word for word in words) and not any(tmp_path.glob("runs/*/*/export")):
            pytest.fail(f"{page.name} uses RUN before it has made one.")
        command = Command(*(filled_in(word, tmp_path) for word in words), cwd=tmp_path)
        if absent and words[0] != "plan":
            assert "does not exist" in command.wait(expect=2).output
        else:
            command.wait()
    monkeypatch.chdir(tmp_path)
    train = twinstep.train
    monkeypatch.setattr(twinstep, "train", lambda *words: train(*shortened(words)), raising=False)
    for code in blocks(page, "python"):
        exec(code, {})


def test_every_link_leads_somewhere():
    for page in [*PAGES, CHECKOUT / "CONTRIBUTING.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in anchors, (page, anchor)


def test_the_api_reference_is_up_to_date():
    generator = runpy.run_path(str(CHECKOUT / "docs/make_reference.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run `make docs`."
