"""`debug=nan` names the operation that spoils a step, and passes over harmless infinities."""

import re

import pytest

from commands import PROJECT, assert_same_weights, stranger, train

MODULES = {"jax": "spoilt_flax", "lightning": "spoilt_torch"}
SHARDED = "backend.devices=2", "backend.sharding=fsdp", "backend.microbatches=2"


def spoilt(backend, *overrides):
    return stranger(f"backend={backend}", f"model._target_={MODULES[backend]}.Net", *overrides)


def blames(output, backend, call):
    """Says whether the message's first operation is at the line that has `call`."""
    path = PROJECT / f"{MODULES[backend]}.py"
    number = re.search(rf"{path.name}:(\d+)", output)[1]
    return call in path.read_text().splitlines()[int(number) - 1] and "Traceback" not in output


def test_a_nan_is_traced_to_its_layer_and_line(twinstep):
    output = twinstep(*spoilt("lightning", "debug=nan", "model.fault=log"), expect=1)
    assert "The loss is not finite at step 3.\n  log gave NaN in the layer blocks.1" in output
    assert blames(output, "lightning", "torch.log(h")


@pytest.mark.system
def test_masks_and_routine_overflows_leave_a_run_unchanged(backend, tmp_path):
    # Targets this large overflow fp16's gradients, until the loss scale has come down.
    words = spoilt(
        backend,
        "backend.precision=fp16",
        "dataset.extra=y",
        "dataset.value=3e3",
    )
    watched = train(tmp_path / "watched", *words, "debug=nan")
    assert 0 < watched.curve("train/skipped")[-1] < 12
    plain = train(tmp_path / "plain", *words)
    assert watched.curve().tolist() == plain.curve().tolist()
    assert_same_weights(watched, plain)


@pytest.mark.system
def test_an_overflow_is_named_before_the_nan_that_follows(twinstep, backend):
    output = twinstep(*spoilt(backend, "debug=nan", "model.fault=overflow"), expect=1)
    assert "The loss is not finite at step 3.\n  exp gave an infinity" in output
    assert blames(output, backend, ".exp(")


@pytest.mark.system
def test_a_row_that_is_masked_whole_is_blamed_on_its_softmax(twinstep, backend):
    output = twinstep(*spoilt(backend, "debug=nan", "model.fault=mask"), expect=1)
    assert re.search(r"turned it into NaN.*\n.*softmax", output)


@pytest.mark.system
def test_the_backward_pass_is_watched_on_shards_and_in_micro_batches(twinstep, backend):
    output = twinstep(*spoilt(backend, "debug=nan", "model.fault=backward", *SHARDED), expect=1)
    assert re.search(r"The gradient is not finite at step 3.\n  div, .*sqrt", output, re.I)
    assert blames(output, backend, ".sqrt(")


@pytest.mark.system
def test_a_bad_input_is_named_only_if_the_model_uses_it(twinstep, backend):
    words = spoilt(backend, "debug=nan", "dataset._target_=stranger.Gappy")
    twinstep(*words, "dataset.extra=unused")
    output = twinstep(*words, "dataset.extra=y", expect=1)
    assert "step 1.\n  The batch's column 'y' holds NaN." in output
