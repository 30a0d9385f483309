"""A result is never passed off as that of inputs which did not give it."""

import shutil

import numpy as np
import pytest

from commands import PROJECT, Run, assert_same, stranger, train
from twinstep.host.opened_files import file_digest

CHANGED = "THE INPUTS HAVE CHANGED"


@pytest.fixture
def project(tmp_path):
    folder = shutil.copytree(PROJECT, tmp_path / "p", ignore=shutil.ignore_patterns("*.pyc"))
    np.savetxt(folder / "rows.csv", np.random.default_rng(0).normal(size=(500, 5)), delimiter=",")
    return folder


def edit_one_row(file):
    """The row is not among those that the dataset's own fingerprint samples."""
    rows = np.loadtxt(file, delimiter=",")
    rows[40, 0] += 1
    np.savetxt(file, rows, delimiter=",")


def test_one_edited_row_is_named_for_a_finished_run(project, twinstep):
    command = stranger("dataset.file=rows.csv", project=project)
    twinstep(*command)
    assert CHANGED not in twinstep(*command)
    edit_one_row(project / "rows.csv")
    output = twinstep(*command)
    assert CHANGED in output and "the file rows.csv" in output


@pytest.mark.system
def test_a_stopped_run_refuses_an_edited_file_until_it_is_accepted(project, tmp_path):
    command = stranger("dataset.file=rows.csv", project=project)
    train(tmp_path / "run", *command, "run.stop_at=4")
    edit_one_row(project / "rows.csv")
    assert "the file rows.csv" in train(tmp_path / "run", *command, expect=2).output
    run = train(tmp_path / "run", *command, "run.accept_changes=true")
    assert list(run.summary["changes"][0]["differences"]) == ["the file rows.csv"]


@pytest.mark.system
def test_a_retrained_source_of_weights_is_named(tmp_path):
    train(tmp_path / "base", *stranger())
    command = stranger(f"init_from={tmp_path / 'base'}")
    train(tmp_path / "run", *command)
    assert CHANGED not in train(tmp_path / "run", *command).output
    shutil.rmtree(tmp_path / "base")
    train(tmp_path / "base", *stranger("seed=1"))
    assert "what init_from names" in train(tmp_path / "run", *command).output


@pytest.mark.system
def test_a_changed_default_gives_a_new_run_and_the_old_default_the_old_run(project, twinstep):
    module, command = project / "stranger_torch.py", stranger(project=project)
    first, source = twinstep(*command), module.read_text()
    module.write_text(source.replace("width=8", "width=16"))
    assert "model.width: 8 → 16" in twinstep(*command)
    old, new = map(Run, sorted(project.parent.glob("runs/stranger/*")))
    assert (len(old.weights()["stem.bias"]), len(new.weights()["stem.bias"])) == (8, 16)
    assert "model.width: 8 → 16" in twinstep(*command, f"run.dir={old.path}", expect=2)
    assert "nothing left" in twinstep(f"--config-dir={project}", f"run.dir={old.path}")
    module.write_text(source)
    (finished,) = (line for line in first.splitlines() if line.startswith("Finished"))
    assert finished in twinstep(*command).splitlines()


@pytest.mark.system
def test_going_back_again_with_another_rate_goes_back_again(tmp_path):
    command = stranger("checkpoint.every=4", "checkpoint.keep_last=null")
    train(tmp_path / "run", *command)
    command += "run.resume_from=8", "run.accept_changes=true"
    for rate in (0.1, 0.2, 0.2):
        run = train(tmp_path / "run", *command, f"optimizer.lr={rate}")
        np.testing.assert_allclose(run.curve("train/lr")[7:], [0.01, *[rate] * 4])
    assert [each["first_step"] for each in run.summary["attempts"]] == [0, 8, 8]


@pytest.mark.system
def test_a_sweep_reads_large_files_beside_the_code_and_names_their_change(project, twinstep):
    (project / "data").mkdir()
    np.savetxt(project / "data/rows.csv", np.arange(50_000).reshape(-1, 5) / 5e4, delimiter=",")
    np.savetxt(project / "large.csv", np.arange(60_000).reshape(-1, 5) / 6e4, delimiter=",")
    command = "-m", *stranger("dataset.file=data/rows.csv,large.csv", project=project)
    twinstep(*command)
    sizes = (Run(each).summary["data"] for each in project.parent.glob("runs/stranger/*"))
    assert sorted(int(each.split()[0]) for each in sizes) == [10_000 - 41, 12_000 - 41]
    edit_one_row(project / "large.csv")
    assert twinstep(*command).count(CHANGED) == 1


@pytest.mark.system
def test_a_sweep_finds_the_files_that_a_search_beside_the_code_finds(project, tmp_path):
    (project / "data/deep").mkdir(parents=True)
    (project / "data/deep/large.csv").write_text("0\n" * 2**20)
    command = stranger("dataset._target_=stranger.Found", "dataset.workers=1", project=project)
    assert_same(train(tmp_path / "trial", "-m", *command), train(tmp_path / "run", *command))


@pytest.mark.system
def test_a_file_that_is_read_on_import_counts_and_may_go_once_the_run_is_over(project, twinstep):
    reading = "Path(__file__).with_name('rows.csv').read_text()\n"
    (project / "eager.py").write_text(f"from stranger import Path, Rows\n{reading}")
    command = stranger("dataset._target_=eager.Rows", project=project)
    twinstep(*command)
    edit_one_row(project / "rows.csv")
    assert "the file rows.csv" in twinstep(*command)

    command = stranger("dataset.file=rows.csv", project=project)
    twinstep(*command)
    (project / "rows.csv").write_text("not,numbers")
    output = twinstep(*command)
    assert "cannot be compared" in output and "Finished" in output


@pytest.mark.system
def test_a_setting_that_is_left_out_again_is_no_changed_default(twinstep):
    twinstep(*stranger("model.width=4"))
    assert "default" not in twinstep(*stranger())


@pytest.mark.parametrize("size", [1, 2**20, 5 * 2**20 + 1])
def test_every_byte_of_a_file_below_the_limit_counts(size, tmp_path):
    digests, places = set(), {None, 0, size // 2, size - 1}
    for place in places:
        content = bytearray(size)
        if place is not None:
            content[place] = 1
        (tmp_path / "file").write_bytes(content)
        digests.add(file_digest(tmp_path / "file"))
    assert len(digests) == len(places)
