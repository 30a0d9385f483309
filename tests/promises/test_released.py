"""What each release recorded in its folder here still holds. The records are never rewritten."""

import inspect
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import released
from twinstep.config.components import locate
from twinstep.config.stored import check_trusted
from twinstep.data.buckets import Buckets
from twinstep.data.shuffling import shuffled_locally
from twinstep_zoo.layers import flax_ops, torch_ops

SLOW = pytest.mark.system


def recorded(kind):
    files = sorted(Path(__file__).parent.glob(f"*/{kind}.json"))
    assert files
    return [entry for file in files for entry in json.loads(file.read_text()).items()]


def assert_takes(now, before, name):
    """Every call that was valid before still is."""
    required = {each.strip("*") for each in now if not each.endswith("=")}
    assert required <= {each.strip("*") for each in before}, f"{name} needs more than it did"
    assert {each.strip("*=") for each in before} <= {each.strip("*=") for each in now}, name
    old, new = ([n.strip("=") for n in each if n[0] != "*"] for each in (before, now))
    assert new[: len(old)] == old, f"{name} has moved a positional argument"


def test_every_released_name_imports_and_takes_its_arguments():
    for name, before in recorded("names"):
        now = released.interface(released.imported(name))
        for member, arguments in before.items():
            assert member in now, f"{name} has lost {member}"
            assert_takes(now[member], arguments, f"{name}.{member}")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("infinity.released.read_release", ["kind", "path"]),
        ("infinity.text.cache.captions_of", ["source", "indices", "draws"]),
        ("mae_resnet.released.read_release", ["path"]),
        ("merlot_reserve.examples.records.padded_spans", ["s", "spans"]),
        ("unitok.evaluation.inception.Inception", ["weights"]),
        ("unitok.evaluation.networks.open_network", ["location"]),
        ("unitok.released.read_release", ["path"]),
    ],
)
def test_what_the_zoo_imported_of_itself_is_still_there(name, arguments):
    found = released.imported(f"twinstep_zoo.{name}")
    assert list(inspect.signature(found).parameters) == arguments


def test_a_star_imports_moved_names():
    exec("from twinstep.data.dataset import *", names := {})
    assert {"Arrays", "Dataset"} <= names.keys()


def test_the_zoos_attention_takes_a_dense_mask():
    x, mask = np.random.default_rng(0).normal(size=(2, 5, 1, 8)).astype("f"), np.tri(5, dtype=bool)
    for ops, array in ((flax_ops, jnp.asarray), (torch_ops, torch.as_tensor)):
        q = array(x)
        masked = ops.attend(q, q, q, array(mask[None, None]))
        np.testing.assert_allclose(masked, ops.attend(q, q, q, causal=True), atol=1e-6)


def test_every_stored_target_resolves_without_being_trusted():
    for target, before in recorded("targets"):
        check_trusted(target, (), ())
        assert_takes(released.arguments(locate(target)), before, target)


@pytest.mark.parametrize(
    ("preset", "pinned"),
    [
        pytest.param(name, pinned, id=name, marks=() if name in released.SYSTEMS else SLOW)
        for name, pinned in recorded("presets")
    ],
)
def test_a_preset_keeps_its_folder_and_its_order(preset, pinned):
    assert released.folders(preset) == pinned["folders"]
    assert released.order(preset) == pinned["order"]


class Shards:
    epoch_order = staticmethod(shuffled_locally)

    def __len__(self):
        return 100_000


class Bucketed:
    buckets = Buckets(np.arange(1000) % 3)

    def __len__(self):
        return 1000


def test_shards_and_buckets_keep_their_order():
    assert released.first_indices(Shards(), 4) == [
        [70265, 48517, 35654, 20801],
        [8639, 3965, 15637, 42628],
        [34416, 51943, 80613, 9513],
    ]
    assert released.first_indices(Bucketed(), 4) == [
        [563, 41, 371, 623],
        [113, 731, 689, 548],
        [344, 584, 356, 836],
    ]
