"""`init_from` takes the tensors of PyTorch's and Lightning's files, and runs nothing in them."""

import collections
import enum
import functools
import zipfile
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from omegaconf import OmegaConf
from torch import nn

from commands import PROJECT
from twinstep.config.composer import Composer
from twinstep.errors import UsageError
from twinstep.experiment.stages import Experiment
from twinstep.runs.weights import open_weights


class Mode(enum.Enum):
    FAST = 1


class Classifier(lightning.LightningModule):
    class Nested:
        pass

    def __init__(self, net, optimizer, options, extras):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def training_step(self, batch, index):
        self.log("loss", loss := self.net(batch).square().mean())
        return loss

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def assert_holds(tensors, state):
    assert tensors.keys() == state.keys()
    for name, expected in state.items():
        np.testing.assert_array_equal(tensors[name].read(), expected.numpy(), name, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("averaged", [False, True])
def test_a_trainers_checkpoint_is_read_whatever_its_hyperparameters(averaged, tmp_path):
    extras = [Mode.FAST, Path("a"), np.arange(3), {1}, Classifier.Nested(), b"x", torch.relu]
    extras += [collections.defaultdict(list, a=[1]), collections.deque([1]), torch.device("cpu")]
    module = Classifier(
        nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)),
        functools.partial(torch.optim.Adam, lr=0.1),
        OmegaConf.create({"sizes": [1, 2], "more": {"name": "${sizes}"}}),
        extras,
    )
    callbacks = [EarlyStopping("loss"), ModelCheckpoint(tmp_path, "last", monitor="loss")]
    trainer = lightning.Trainer(
        max_epochs=1,
        callbacks=callbacks + [WeightAveraging(use_buffers=False)] * averaged,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(12, 3), 4))
    weights = open_weights(str(tmp_path / "last.ckpt"))
    saved = torch.load(tmp_path / "last.ckpt", weights_only=False)
    assert_holds(weights.choose("auto", "")[0], saved["state_dict"])
    assert_holds(weights.raw, saved["current_model_state" if averaged else "state_dict"])


@pytest.mark.parametrize("archive", [True, False])
def test_the_pickle_is_not_run(archive, tmp_path):
    content = {"state_dict": {"w": torch.ones(2)}, "callbacks": Trap(tmp_path / "sprung")}
    torch.save(content, path := tmp_path / "a.ckpt", _use_new_zipfile_serialization=archive)
    if archive:
        assert_holds(open_weights(str(path)).raw, content["state_dict"])
    else:
        with pytest.raises(UsageError, match="loads safely"):
            open_weights(str(path))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("form", ["archive", "compressed", "old"])
def test_types_and_views_keep_their_values(form, tmp_path):
    whole = torch.randn(4, 6)
    state = {
        "count": torch.tensor(2**40 + 1),
        "mask": whole > 0,
        "view": whole[1:, ::2].T,
        "tied": whole,
        "double": whole.double(),
        "empty": torch.zeros(0, 3),
    }
    state |= {"wide": torch.tensor([60000], dtype=torch.uint16)} if form != "old" else {}
    others = {"net._orig_mod.half": nn.Parameter(whole.bfloat16())}
    torch.save(
        state | others, path := tmp_path / "a.pt", _use_new_zipfile_serialization=form != "old"
    )
    if form == "compressed":
        with zipfile.ZipFile(path) as old:
            members = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name, content in members.items():
                new.writestr(name, content)
    assert_holds(open_weights(str(path)).raw, state | {"net.half": whole.bfloat16().float()})


@pytest.mark.filterwarnings("ignore")
def test_what_holds_no_state_dictionary_is_named(tmp_path):
    layer = nn.Linear(30, 30)
    torch.save(layer, tmp_path / "module.pt")
    torch.jit.trace(layer, torch.ones(30)).save(tmp_path / "script.pt")
    torch.save({"epoch": 3}, tmp_path / "bare.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "module.pt").read_bytes()[:-200])
    causes = {"module": "whole module", "script": "TorchScript", "bare": "no dict", "cut": "short"}
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=rf"{name}\.pt .*{cause}"):
            open_weights(str(tmp_path / f"{name}.pt"))


def test_a_wrappers_prefix_comes_with_the_override_that_removes_it(tmp_path):
    def experiment(*overrides):
        return Experiment(Composer([str(PROJECT)]).config(["+experiment=stranger", *overrides]))

    state = {n: torch.randn(shape) for n, shape in experiment().module_spec.shapes.items()}
    torch.save({"state_dict": {f"net.{n}": t for n, t in state.items()}}, tmp_path / "a.ckpt")
    with pytest.raises(UsageError, match="Every name is there") as refusal:
        experiment(source := f"init_from={tmp_path}/a.ckpt").initial_state()
    loaded = experiment(source, str(refusal.value).split('"')[-2]).initial_state()
    assert_holds(loaded, {f"model/{name}": each for name, each in state.items()})
