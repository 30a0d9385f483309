"""Tests nested `_target_`s, and the arguments of classes that were written for Hydra."""

import copy
import functools
import importlib
import pickle
import textwrap

import pytest
import torch
import yaml
from omegaconf import DictConfig

from twinstep.config.components import Component, instantiated
from twinstep.config.schema import DatasetConfig
from twinstep.config.serialization import add_defaults, location_keys, to_dict, training_settings
from twinstep.config.stored import check_trusted
from twinstep.config.validation import from_dict
from twinstep.errors import UsageError

SOURCE = """
    import dataclasses, enum, os, pathlib
    from subprocess import Popen
    from typing import Any, Callable, Dict, List, Optional, Tuple, Union

    import torch
    from omegaconf import DictConfig
    from torch import nn

    @dataclasses.dataclass
    class Head:
        width: int = 1
        layer: Any = None

    class Takes:
        def __init__(
            self, net: nn.Module = None, act: Optional[Callable] = None,
            layers: list[nn.Module] = (), named: Dict[str, nn.Module] = None,
            head: Optional[Head] = None, size: int = 1, free=None,
            spec: dict = None, cfg: DictConfig = None, lambda_: float = 1.0,
        ):
            vars(self).update(locals())

        @classmethod
        def from_size(cls, size):
            return cls(size=size)

    class Open(Takes):
        def __init__(self, depth=1, **kwargs):
            self.kwargs = kwargs

    class Bare(nn.Module):
        pass

    class Data:
        def __init__(
            self, data_dir: str = "data/", split: Tuple[int] = (1,), workers: int = 3,
            num_workers: int = 0, names: List[str] = None, rate: Union[str, float] = "auto",
            drop: int = 0, cache: pathlib.Path = None, limit: int = 5, count: int = 1,
            transforms: dict = None, tag: str = None, shape=(1, 28), head: Head = None,
        ):
            vars(self).update(locals())

        def train_dataloader(self): ...

    def make(first=None, second=None):
        return first, second
"""
RELU, LINEAR = {"_target_": "torch.nn.ReLU"}, {"_target_": "torch.nn.Linear", "_args_": [2, 3]}


@pytest.fixture(scope="module", autouse=True)
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("targets")
    (root / "spaced").mkdir()
    (root / "spaced/parts.py").write_text(textwrap.dedent(SOURCE))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        yield root


def component(name, kind=Component, **values):
    made = from_dict(kind, {"_target_": f"spaced.parts.{name}", **values}, "model")
    assert from_dict(kind, yaml.safe_load(yaml.safe_dump(to_dict(made)))) == made
    return pickle.loads(pickle.dumps(made))


def test_nodes_are_built_anew_under_any_annotation():
    takes = component(
        "Takes",
        net={"_target_": "torch.nn.Sequential", "_args_": [LINEAR, RELU]},
        act={"_target_": "torch.optim.SGD", "_partial_": True, "lr": 0.5, "params": "???"},
        layers=[RELU],
        named={"a": RELU},
        head={"layer": RELU},
        size={"_target_": "builtins.max", "_args_": [2, 7]},
        free={"inner": [{"_target_": "spaced.parts.Takes.from_size", "size": 4}]},
    )
    built = takes.build()
    assert built.net[0].weight.shape == (3, 2) and built.net is not takes.build().net
    assert type(built.act) is functools.partial and built.act.keywords == {"lr": 0.5}
    relus = built.layers[0], built.named["a"], built.head.layer
    assert all(isinstance(each, torch.nn.ReLU) for each in relus)
    assert (built.size, built.free.inner[0].size) == (7, 4)
    head = {"_target_": "spaced.parts.Head", "width": 5}
    assert component("Takes", head=head).build().head.width == 5
    assert instantiated(LINEAR, bias=False).bias is None


def test_a_class_that_asks_for_a_mapping_builds_it_itself():
    node = {"_target_": "nowhere.Net", "note": "${oc.env:HOME}"}
    built = component("Takes", spec=node, cfg=node).build()
    assert type(built.spec) is dict and built.spec == node
    assert isinstance(built.cfg, DictConfig) and built.cfg.note == "${oc.env:HOME}"
    assert component("Takes", net=node, _recursive_=False).build().net == node
    assert isinstance(component("Takes", spec=RELU, _recursive_=True).build().spec, torch.nn.ReLU)
    built = component("Data", transforms={"train": RELU}).build()
    assert isinstance(built.transforms["train"], torch.nn.ReLU)


def test_a_mapping_is_a_dictionary_with_attributes():
    free = component("Takes", free={"adam": {"lr": 0.1}}).build().free
    for each in (free, copy.deepcopy(free), pickle.loads(pickle.dumps(free))):
        assert isinstance(each, dict) and each.adam.lr == 0.1 and not hasattr(each, "sgd")
    assert yaml.safe_load(yaml.safe_dump(free)) == free
    assert type(component("Takes", free={"a": 1}, _convert_="all").build().free) is dict


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (
            "Takes",
            {"layers": [LINEAR | {"bais": 1}]},
            r"model.layers.0.bais .* model.layers.0.bias",
        ),
        ("Takes", {"head": {"layer": {"_target_": "torch.nn.Relu"}}}, r"model.head.layer._target_"),
        ("Takes", {"net": LINEAR | {"bias": "???"}}, "model.net.bias is needed"),
        ("Takes", {"net": RELU | {"_partial_": "yes"}}, "model.net._partial_=yes"),
        ("Takes", {"net": {"_target_": "os.system"}}, "cannot be used"),
        ("Takes", {"_partial_": True}, "model._partial_=true"),
        ("Takes", {"_args_": [1]}, "by name"),
        ("Takes", {"size": "wide"}, "model.size=wide should be a whole number"),
        ("Bare", {"width": 1}, "model.width is not a setting"),
    ],
)
def test_a_mistake_is_named_by_its_key(name, values, message):
    with pytest.raises(UsageError, match=message):
        component(name, **values)


def test_extra_keys_go_to_kwargs_and_are_training_settings():
    made = component("Open", size=2, colour="red")
    assert made.build().kwargs == {"size": 2, "colour": "red"}
    assert training_settings(made).items() >= {"size": 2, "colour": "red"}.items()
    with pytest.warns(UserWarning, match="Did you mean depth"):
        component("Open", dept=2)


def test_an_argument_is_set_with_or_without_its_underscore():
    assert component("Takes", lambda_=2) == component("Takes", **{"lambda": 2})
    values = {"_target_": "spaced.parts.Takes", "lambda_": 2, "lambda": 3}
    add_defaults(Component, values)
    assert values["lambda_"] == from_dict(Component, values).settings["lambda_"] == 3


def test_a_datamodule_gets_its_values_as_from_hydra():
    given = {"names": None, "rate": 0.1, "drop": 0.5, "cache": "c", "limit": None, "tag": None}
    given |= {"data_dir": "mnist/", "workers": 2, "num_workers": 4}
    data = component("Data", DatasetConfig, split=[8, 1, 1], count=1e3, **given)
    built = vars(data.build())
    assert built.items() >= given.items() and built["split"] == [8, 1, 1]
    assert type(built["count"]) is int
    assert not {"workers", "num_workers"} & set(training_settings(data))
    assert location_keys(data) == {"data_dir"}


def test_a_datamodule_keeps_its_own_defaults():
    add_defaults(DatasetConfig, values := {"_target_": "spaced.parts.Data"})
    data = from_dict(DatasetConfig, values)
    built = data.build()
    assert (built.shape, built.head, built.names, built.workers) == ((1, 28), None, None, 3)
    assert training_settings(data) == {"_target_": "spaced.parts.Data"}


def test_code_that_uses_omegaconf_gets_what_omegaconf_accepts(root):
    (root / "spaced/merging.py").write_text(
        "from omegaconf import OmegaConf\n"
        "class Plain:\n"
        "    def __init__(self, cfg): self.lr = OmegaConf.create(cfg).lr\n"
        "def factory(cfg): return OmegaConf.to_container(cfg)\n"
    )
    importlib.invalidate_caches()
    assert instantiated({"_target_": "spaced.merging.Plain", "cfg": {"lr": 2}}).lr == 2
    assert instantiated({"_target_": "spaced.merging.factory", "cfg": {"lr": 2}}) == {"lr": 2}


def test_a_class_that_calls_instantiate_gets_its_target_unbuilt(root):
    (root / "spaced/building.py").write_text(
        "import hydra\n"
        "def make(node): return hydra.utils.instantiate(node)\n"
        "class Plain:\n"
        "    def __init__(self, act): self.act = make(act)\n"
    )
    importlib.invalidate_caches()
    plain = from_dict(Component, {"_target_": "spaced.building.Plain", "act": RELU})
    assert isinstance(plain.build().act, torch.nn.ReLU)


def test_the_workers_of_a_nested_loader_are_no_training_setting():
    def settings(**keys):
        loader = {"_target_": "torch.utils.data.DataLoader", "dataset": [1], **keys}
        return training_settings(component("make", DatasetConfig, first=loader), "dataset.")

    assert settings(num_workers=2, pin_memory=True) == settings() != settings(batch_size=2)


@pytest.mark.parametrize(
    "target",
    [
        *("torch.nn.Linear", "torch.optim.Adam", "torch.optim.lr_scheduler.ReduceLROnPlateau"),
        *("torch.utils.data.DataLoader", "torch.utils.data.random_split"),
        *("torch.nn.functional.cross_entropy", "torch.nn.functional.gelu"),
        *("torchmetrics.Accuracy", "torchmetrics.MetricCollection", "torchmetrics.MeanMetric"),
        *("flax.linen.Dense", "flax.nnx.Linear", "flax.nnx.Sequential", "flax.linen.relu"),
        *("optax.softmax_cross_entropy", "optax.losses.huber_loss"),
        *("spaced.parts.Takes", "spaced.parts.Takes.from_size", "spaced.parts.make"),
    ],
)
def test_a_stored_config_may_name_the_users_code_and_what_only_computes(target, root):
    check_trusted(target, (), [str(root)])


@pytest.mark.parametrize(
    "target",
    [
        *("torch.load", "torch.nn.modules.module.torch.load", "torch.nn.Module.compile"),
        *(
            "torch.utils.data.datapipes.iter.FileOpener",
            "torchmetrics.image.fid.NoTrainInceptionV3",
        ),
        *("spaced.parts.Popen", "spaced.parts.pathlib.Path", "spaced.parts.torch.load"),
        *("hydra.utils.get_method", "runs.theirs.planted.Net"),
        *("twinstep.config.components.Component", "twinstep.config.components.instantiated"),
    ],
)
def test_a_stored_config_may_name_nothing_else(target, root):
    (root / "hydra").mkdir(exist_ok=True)
    (run := root / "runs/theirs").mkdir(parents=True, exist_ok=True)
    (run / "summary.json").write_text("{}")
    (run / "planted.py").write_text("raise AssertionError('This was imported.')")
    with pytest.raises(UsageError, match=r"If you trust it|cannot be used"):
        check_trusted(target, (), [str(root)])
