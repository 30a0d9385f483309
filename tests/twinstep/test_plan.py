import json
import sys

import pytest

from commands import CHECKOUT, PROJECT, toy, train
from twinstep.cli.main import run as main
from twinstep.runs.checkpoints import FolderStore
from twinstep.runs.folder import RunFolder

ABSENT = "dataset.file=/absent"
ON_SLURM = ["hydra/launcher=slurm", "hydra.launcher.partition=big"]


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments, expect=0, form=("--json",)):
        assert main(["plan", *map(str, arguments), *form]) == expect
        out, call.err = capsys.readouterr()
        return json.loads(out) if form and not expect else out

    return call


@pytest.mark.system
def test_state_and_checkpoint_are_those_of_a_real_run(plan, trained, backend, tmp_path):
    arguments = toy(f"backend={backend}", experiment="toy_gan")
    found, run = plan(*arguments), trained(*arguments)
    assert found["memory"]["state"] == run.summary["attempts"][0]["state_bytes_per_device"]
    state = FolderStore(RunFolder(run.path)).all()[20].state()
    assert found["checkpoint_bytes"] == sum(each.read().nbytes for each in state.values())
    assert found["parameters"]["total"] == sum(each.size for each in run.weights().values())
    spans = {
        each["name"]: [each["start"], each["start"] + each["steps"]] for each in found["phases"]
    }
    assert spans == run.summary["phases"] and found["epochs"] == run.curve("train/epoch")[-1]
    rates = dict(pair for phase in found["phases"] for pair in phase["curves"]["lr"])
    assert list(rates.values()) == run.curve("train/lr").tolist()
    assert not list(tmp_path.iterdir())


@pytest.mark.system
def test_a_shards_state_is_that_of_a_real_run(plan, backend, tmp_path):
    layout = "backend.devices=2", "backend.sharding=fsdp", "backend.precision=fp16"
    arguments = toy(
        f"backend={backend}", *layout, "optimizer.name=adam_bf16", "model.across_batch=true"
    )
    attempt = train(tmp_path / "run", *arguments).summary["attempts"][0]
    assert plan(*arguments)["memory"]["state"] == attempt["state_bytes_per_device"]


def test_flops_are_those_of_the_products(plan, backend):
    # Forward, and backward to the weight and to the input, which the first layer can skip.
    stem, rest = 6 * 8, 2 * (8 * 7 + 7 * 8) + 8 * 5
    expected = 2 * 16 * (2 * stem + 3 * rest)
    for more in ([], ["backend.microbatches=2", "backend.nodes=4"]):
        found = plan(*toy(f"backend={backend}", *more))
        assert (found["flops_per_step"], found["flops"]) == (expected, 20 * expected)


def test_both_backends_count_a_convolutional_network_alike(plan):
    one, other = (plan("+experiment=splice", f"backend={each}") for each in ("jax", "lightning"))
    assert one["flops_per_step"] == pytest.approx(other["flops_per_step"], rel=0.02)
    assert one["parameters"] == other["parameters"]
    assert "introns" in plan.err, "the dataset's report belongs beside the JSON"


@pytest.mark.system
def test_memory_follows_the_layout(plan, backend):
    def memory(*more):
        large = "model={width:64,hidden:256,depth:8}", "schedule.batch_size=4096"
        return plan(*toy(f"backend={backend}", *large, "dataset.train=4096", *more))["memory"]

    whole, sharded = memory(), memory("backend.devices=8", "backend.sharding=fsdp")
    assert whole["peak"] == whole["state"] + whole["working"]
    assert whole["working"] > 8 * 4096 * 256 * 4, "each block keeps its hidden layer"
    for kind in ("state", "working"):
        assert sharded[kind] == pytest.approx(whole[kind] / 8, rel=0.02)
    assert memory("backend.activation_checkpointing=true")["working"] < 0.6 * whole["working"]
    assert memory("backend.microbatches=4")["working"] < 0.3 * whole["working"]
    assert memory("backend.ema_on_cpu=true")["peak"] == whole["peak"] - whole["ema"]


@pytest.mark.parametrize(
    "chosen",
    [
        "backend=jax optimizer.name=optax.lion",
        "backend=lightning optimizer.name=torch.optim.RMSprop",
    ],
)
def test_a_frameworks_own_optimizer_is_asked_for_its_state(plan, chosen):
    memory = plan(*toy(*chosen.split(), "optimizer.eps=1e-8"))["memory"]
    assert memory["optimizer"] == memory["weights"] + 4 * 21, "one moment and a count a tensor"


def test_fixed_and_frozen_parts_are_counted_apart_and_nothing_is_fetched(plan):
    frozen = [f"schedule.phases.{name}.freeze=[head]" for name in ("warmup", "main", "finetune")]
    found = plan(*toy("model._target_=planted.Branching", "backend=lightning", *frozen))
    counts = found["parameters"]
    assert (counts["fixed"], counts["frozen"], counts["total"] - counts["trained"]) == (29, 45, 45)
    assert found["flops_per_step"] is None and "cannot be traced" in found["unknown"][0]


def test_what_only_absent_data_could_tell_is_unknown(plan):
    found = plan(*toy(ABSENT, "schedule.steps=3epochs"))
    assert (found["steps"], found["epochs"], found["flops"], found["memory"]["peak"]) == (None,) * 4
    assert found["parameters"]["total"] == 417 and "/absent" in found["data"]["absent"]
    assert "unknown (20%)" in plan(*toy(ABSENT, "schedule.steps=3epochs"), form=())
    assert plan(*toy(ABSENT, "schedule.steps=3epochs", "declared.examples=1600"))["steps"] == 300
    found = plan("+experiment=mae_resnet", "dataset=image_folder")
    assert found["parameters"] is None and found["steps"] == 1200
    assert found["run"]["action"] == "unknown" and "dataset.root" in found["run"]["reason"]


def test_a_users_plain_module_is_planned_from_its_data(plan):
    for experiment in ("torch_spirals", "flax_spirals"):
        found = plan(f"--config-dir={CHECKOUT}/docs/tutorial", f"+experiment={experiment}")
        assert [phase["trained"] for phase in found["phases"]] == [4547, 4547, 195]
        assert found["phases"][2]["flops_per_step"] < found["flops_per_step"] / 2


@pytest.mark.system
def test_it_shows_until_and_the_phase_that_waits_for_its_steps(plan):
    words = toy(
        *("backend=lightning", "schedule.phases.finetune.length=rest"),
        "schedule.phases.main.until={metric:train/loss,below:0.5}",
    )
    shown = plan(*words, form=())
    assert "main ends sooner if train/loss ≤ 0.5" in shown
    assert any(line.split()[:3] == ["finetune", "those", "left"] for line in shown.splitlines())


def test_it_says_what_the_command_would_find(plan, trained):
    def action(*arguments):
        found = plan(*arguments)["run"]
        return found["action"], found["step"]

    done, stopped = trained(*toy("backend=lightning")), CHECKOUT / "tests/formats/1/jax"
    assert action(*toy()) == ("start", 0)
    assert action(*toy("backend=lightning", f"run.dir={done.path}")) == ("done", 20)
    continued = f"--config-dir={PROJECT}", f"run.dir={stopped}"
    assert action(*continued) == ("continue", 15)
    assert action(*continued, "optimizer.lr=1") == ("refused", None)
    extended = plan(*continued, "schedule.steps=100", "run.accept_changes=true")
    assert [phase["steps"] for phase in extended["phases"]] == [4, 8, 88]


def test_the_batch_script_needs_no_cluster_and_trains_no_need(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    need = "+needs.first={experiment:toy}", "init_from=needs://first"
    found = plan(
        *toy("backend=lightning", "backend.nodes=2", "backend.devices=8", *need, *ON_SLURM)
    )
    first, second = found["batch_scripts"]
    assert found["needs"][0]["action"] == "start" and "--nodes=1" in first
    for line in ("nodes=2", "ntasks-per-node=8", "gpus-per-node=8", "partition=big", "dependency="):
        assert f"#SBATCH --{line}" in second
    swept = plan("-m", *toy("model.depth=1,2", *ON_SLURM))
    assert [each["parameters"]["total"] for each in swept["trials"]] == [274, 417]
    assert "#SBATCH --array=0-1" in swept["batch_scripts"][0] and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("schedule.phases.main.freeze=[haed]", "Did you mean head?"),
        ("backend.devices=3", "does not divide"),
        ("hydra.launcher.partition=gpu", "is not a setting"),
        ("hydra/sweeper=optuna", "decides as it goes"),
    ],
)
def test_a_bad_config_is_refused_as_training_would(plan, word, said):
    assert plan(*toy(word), expect=2) == "" and said in plan.err


def test_a_grid_shows_each_datasets_summary_once(plan, monkeypatch):
    def dry_run(trial, *flags):
        print(f"{trial.config.dataset.settings['train']} examples")
        return {}

    monkeypatch.setattr("twinstep.cli.plan.dry_run", dry_run)
    assert len(plan("-m", *toy("seed=0,1,2", "dataset.train=32,64"))["trials"]) == 6
    assert plan.err.splitlines() == ["32 examples", "64 examples"]
