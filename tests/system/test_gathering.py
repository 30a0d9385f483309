"""A sharded model is never whole in a rank, and its step sends weights and little else."""

import numpy as np
import pytest

from commands import PROJECT, assert_same, assert_same_weights, stranger, train

pytestmark = pytest.mark.system
FSDP = "backend.devices=2", "backend.sharding=fsdp"


def test_a_plain_torch_module_is_built_in_pieces_with_the_values_of_a_whole_one(tmp_path):
    large = stranger(
        "model._target_=sharded_torch.Large", "schedule.steps=1", "optimizer={name:sgd,lr:1e-3}"
    )
    whole, run = train(tmp_path / "whole", *large), train(tmp_path / "run", *large, *FSDP)
    assert_same_weights(run, whole, 1e-6)
    grown = [each.curve("train/grown")[0] for each in (run, whole)]
    print(grown)
    assert grown[0] < 0.85 * grown[1]


def test_a_constructor_may_differentiate_map_and_script_its_layers(tmp_path):
    probing = stranger("model._target_=sharded_torch.Probing", "schedule.steps=1")
    probing = *probing, "optimizer={name:sgd,lr:1e-3}"
    whole, run = train(tmp_path / "whole", *probing), train(tmp_path / "run", *probing, *FSDP)
    assert_same_weights(run, whole, 1e-6)


def test_a_constructor_that_differs_by_rank_is_refused_and_does_not_hang(twinstep):
    command = stranger("model={_target_:sharded_torch.Large,nosy:true}", *FSDP)
    assert "must do the same on every rank" in twinstep(*command, expect=2)


def test_torch_gathers_in_bf16_only_what_autocast_would_round(tmp_path):
    mixed = stranger("model._target_=sharded_torch.Mixed", "backend.precision=bf16")
    copies = train(tmp_path / "copies", *mixed, "backend.devices=2")
    run = train(tmp_path / "run", *mixed, *FSDP)
    kept = train(tmp_path / "kept", *mixed, *FSDP, "backend.reshard=false")
    for each in (run, kept):
        np.testing.assert_allclose(each.curve(), copies.curve(), 1e-6)
    # A step reports what the one before it sent, and the first step sends float32.
    (first, later), (_, once) = (each.curve("train/sent")[[1, 4]] for each in (run, kept))
    print(first, later, once)
    assert later < 0.6 * first and once < 0.55 * later


def test_a_weight_that_only_later_steps_use_in_float32_is_reported_with_a_way_out(tmp_path):
    late = stranger("model._target_=sharded_torch.Late", "backend.precision=bf16", *FSDP)
    rounded = train(tmp_path / "rounded", *late)
    exact = train(tmp_path / "exact", *late, "backend.gather_rounded=false")
    assert rounded.output.count("gather_rounded=false") == 1 and "16 bits" not in exact.output
    assert rounded.curve()[1] == exact.curve()[1] and rounded.curve()[2] != exact.curve()[2]


@pytest.mark.parametrize("habit", ["model.scanned=false", "model.scanned=true"])
def test_a_users_flax_transformer_gets_the_same_numbers_in_shards(habit, trained, tmp_path):
    command = f"--config-dir={PROJECT}", "+experiment=transformer", habit, "optimizer.name=sgd"
    assert_same(train(tmp_path / "run", *command, *FSDP), trained(*command), 1e-5)
