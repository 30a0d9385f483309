"""Bad config gets one message, before any framework is imported, and leaves nothing behind."""

import subprocess
import sys

import pytest
import yaml

from commands import PROJECT, toy
from twinstep import UsageError
from twinstep.cli.main import run
from twinstep.config.composer import Composer
from twinstep.config.overrides import normalised
from twinstep.config.serialization import training_settings
from twinstep.jobs.trials import make_trial
from twinstep.runs.identity import base_folder

MAE = "+experiment=mae_resnet"
MISTAKES = [
    ([MAE, "optimizer.lrr=1"], "optimizer.lrr is not a setting. Did you mean optimizer.lr?"),
    ([MAE, "+optimizer.lrr=1"], "optimizer.lrr is not a setting. Did you mean optimizer.lr?"),
    ([MAE, "+model.base_chanels=4"], "Did you mean model.base_channels?"),
    ([MAE, "sed=1"], "Did you mean seed?"),
    (["+experiment=mae_resnt"], "+experiment=mae_resnt does not exist. Did you mean mae_resnet?"),
    ([MAE, "backend=torch"], "backend=torch does not exist. Choose from: auto, jax, lightning."),
    ([MAE, "optimizer.lr=fast"], "optimizer.lr=fast should be a number"),
    ([MAE, "schedule.batch_size=2.5"], "schedule.batch_size=2.5 should be a whole number"),
    ([MAE, "schedule.batch_size=true"], "should be a whole number"),
    ([MAE, "schedule.steps=-5"], "schedule.steps=-5 is negative"),
    ([MAE, "schedule.phases.warmup.length=-1"], "schedule.phases.warmup.length=-1 is negative"),
    ([MAE, "schedule.phases.warmup.length=0.1"], "Did you mean 10%?"),
    ([MAE, "schedule.phases.warmup.length=5000"], "schedule.phases take 5720 steps"),
    ([MAE, "schedule.phases.warmpu.length=5"], "Did you mean schedule.phases.warmup?"),
    ([MAE, "schedule.phases.warmup.knobs.lamda_cls=1"], "Did you mean lambda_cls?"),
    ([MAE, "backend.sharding=fdsp"], "Did you mean fsdp?"),
    (
        [MAE, "schedule.batch_size=100", "backend.devices=8", "backend.microbatches=2"],
        "schedule.batch_size=100 does not divide among 8 devices × 2 micro-batches. Use 96 or 112.",
    ),
    ([MAE, "backend.nodes=2"], "backend.nodes=2, but this command runs on 1"),
    ([MAE, "optimizer=sgd", "optimizer.eps=1e-3"], "optimizer.eps has no effect on sgd"),
    ([MAE, "tracker.project=x"], "Add tracker=wandb"),
    ([MAE, "run.root=s3://bucket/runs"], "run.root=s3://bucket/runs is a URL"),
    ([MAE, "checkpoint.dir=nfs://bucket"], "is a URL, but not of the form s3://"),
    ([MAE, "init_from=nowhere"], "does not exist"),
    ([MAE, "eval.every=0"], "eval.every=0 should be more than nothing"),
    ([MAE, "seed=0,1"], "Add -m"),
    ([MAE, "hydra.run.dir=x"], "See run.root and run.dir"),
    ([MAE, "hydra.launcher.jbos=2"], "Did you mean hydra.launcher.jobs?"),
    (["-m", MAE, "optimizer.lr=1e-3,-1"], "In the trial optimizer.lr=-1: "),
    ([MAE, "hydra/launcher=slurm", "hydra.launcher.nodes=2"], "follows from backend.nodes"),
    (["seed=1"], "No model is chosen"),
    (["run.dir=nowhere"], "is not a run folder"),
    (["lsit"], "Did you mean list?"),
]


@pytest.mark.parametrize(("arguments", "message"), MISTAKES, ids=lambda each: str(each)[-40:])
def test_a_mistake_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run(arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.system
def test_mistakes_and_help_import_no_framework(tmp_path):
    commands = [arguments for arguments, _ in MISTAKES] + [[], ["--help"], ["list"]]
    script = f"""
import sys
from twinstep.cli.main import run
for arguments in {commands!r}:
    run(arguments)
print("imported:", sorted({{"jax", "torch", "lightning"}} & set(sys.modules)))"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.endswith("imported: []\n")
    assert "+experiment=mae_resnet" in result.stdout


@pytest.mark.system
def test_a_freeze_pattern_that_matches_nothing_leaves_no_folder(backend, twinstep, tmp_path):
    output = twinstep(*toy(f"backend={backend}", "schedule.phases.main.freeze=[blokcs]"), expect=2)
    assert output.splitlines() == [
        "Error: schedule.phases.main.freeze: 'blokcs' matches no tensor of the model. "
        "Did you mean blocks?"
    ]
    assert not list(tmp_path.iterdir())


def compose(*overrides):
    return Composer([str(PROJECT)]).config([normalised(each) for each in overrides])


def test_numbers_mean_what_a_person_means():
    config = compose(
        MAE, "optimizer.lr=1e-4", "log.every=1_000", "schedule.steps=10000.0", "seed=1e3"
    )
    assert (config.optimizer.lr, config.log.every, config.seed) == (1e-4, 1000, 1000)
    assert base_folder(config) == base_folder(
        compose(MAE, "optimizer.lr=0.0001", "schedule.steps=1e4", "seed=1000")
    )


@pytest.mark.parametrize(
    "text", ["two words", "a=b; c", "$(touch x) `y` $HOME", 'it\'s "so"', "café (1)", "a\\b"]
)
def test_text_stays_text(text):
    assert compose("+experiment=toy", f"model.note={text}").model.settings["note"] == text


def test_only_training_settings_and_the_backend_name_choose_the_folder():
    plain = base_folder(compose(MAE))
    same = (
        "seed=0 backend.devices=2 backend.sharding=fsdp dataset.workers=2 log.every=3 tracker=wandb"
    )
    assert base_folder(compose(MAE, *same.split())) == plain
    for change in (
        "seed=1",
        "backend=lightning",
        "backend.precision=bf16",
        "model.dropout_prob=0.1",
    ):
        assert base_folder(compose(MAE, change)) != plain


def test_another_dataset_keeps_only_the_experiments_settings_that_it_has():
    published = "+experiment=mae_resnet_latent_256"
    assert compose(published, "dataset=digits").dataset.settings == {"zoom": 2, "fold": 0}
    assert (
        compose(published, "dataset=captioned", "dataset.root=x").dataset.settings["image_size"]
        == 256
    )


@pytest.mark.parametrize("experiment", ["mae_resnet_latent_256", "splice_paper_80", "unitok_large"])
def test_declared_facts_lapse_with_the_settings_that_they_repeat(experiment):
    facts = compose(f"+experiment={experiment}", "dataset=digits").declared.facts
    assert not {"image_size", "window"} & set(facts)
    kept = compose(f"+experiment={experiment}", "dataset=captioned", "dataset.root=x").declared
    assert ("image_size" in kept.facts) == (experiment != "splice_paper_80")
    assert ("channels" in facts) == (experiment == "unitok_large"), "a plain value stays"


def test_a_key_at_its_default_is_not_part_of_the_hash():
    assert "model.dropout_prob" not in training_settings(compose(MAE, "model.dropout_prob=0"))


def test_hydra_shows_and_completes_every_key(capsys, monkeypatch):
    assert run([MAE, "optimizer.eps=${optimizer.lr}", "--cfg", "job", "--resolve"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert shown["optimizer"]["eps"] == shown["optimizer"]["lr"]
    assert (shown["checkpoint"]["keep_last"], shown["model"]["dropout_prob"]) == (2, 0)
    monkeypatch.setenv("COMP_LINE", f"twinstep {MAE} backend.micro")
    monkeypatch.setattr(sys, "argv", ["twinstep"])
    assert run(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.split() == ["backend.microbatches="]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_experiment_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "experiment").mkdir()
    text = (PROJECT / "experiment/toy.yaml").read_text()
    (tmp_path / "experiment/saved.yaml").write_text(text, encoding, newline="\r\n")
    (tmp_path / "experiment/bare.yaml").write_text(text.partition("\n")[2])
    composer = Composer([str(tmp_path), str(PROJECT)])
    saved, clean = (composer.config([f"+experiment={name}"]) for name in ("saved", "toy"))
    assert training_settings(saved) == training_settings(clean)
    with pytest.raises(UsageError, match="@package _global_"):
        composer.config(["+experiment=bare"])


@pytest.mark.system
def test_fewer_tasks_or_gpus_than_asked_for_are_refused(twinstep, backend, tmp_path):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    output = twinstep(*toy("backend=lightning", "backend.devices=4"), env=env, expect=2)
    assert "needs 4 tasks, but torchrun started 2" in output
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    output = twinstep(*toy(f"backend={backend}", "backend.accelerator=gpu"), env=hidden, expect=2)
    assert "=1" in output.replace("for 1", "=1")
    assert " 0" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", ["a/b", "a//b/", "/a/./b", "a/c/../b", "../a/b"])
def test_a_folder_in_a_bucket_is_read_as_a_path(folder):
    trial = make_trial(Composer([]), [MAE, f"checkpoint.dir=s3://bucket/{folder}"])
    assert trial.config.checkpoint.dir == "s3://bucket/a/b"
