"""`plan --device` says whether a run fits a card, and the settings that it offers do fit."""

import json
import sys

import pytest

from commands import toy
from twinstep import UsageError
from twinstep.cli.main import run as main
from twinstep.planning.cards import find_card

GIB = 2**30
DEEP = "model={width:64,hidden:256,depth:4}", "schedule.batch_size=4096", "dataset.train=4096"
WIDE = "model={width:1024,hidden:1024,depth:8}", "schedule.batch_size=16"


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments, card=None):
        flags = ["--device", f"{card / GIB:.9f}GB"] if card else []
        assert main(["plan", *arguments, *flags, "--json"]) == 0
        out, call.err = capsys.readouterr()
        return json.loads(out)

    return call


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        ("h100", 79),
        ("NVIDIA H100", 79),
        ("A100 80GB", 80),
        ("a100", 40),
        ("48GB", 48),
        ("1.5g", 1.5),
    ],
)
def test_a_card_is_named_or_given_by_its_size(text, gib):
    assert find_card(text).memory == gib * GIB


@pytest.mark.parametrize("text", ["h1000", "0GB", "80", ""])
def test_an_unknown_card_is_refused_with_the_known_ones(text):
    with pytest.raises(UsageError, match=r"as in --device 48GB, or one of: .*h100"):
        find_card(text)


@pytest.mark.system
@pytest.mark.parametrize(
    ("model", "share", "offered"),
    [
        (DEEP, 1.0, "backend.activation_checkpointing=true"),
        (DEEP, 0.2, "backend.microbatches="),
        (WIDE, 0.6, "backend.sharding=fsdp"),
    ],
    ids=["recomputing", "accumulating", "sharding"],
)
def test_the_offered_settings_fit_and_keep_the_run(plan, backend, model, share, offered):
    arguments = toy(f"backend={backend}", *model)
    card = share * plan(*arguments)["memory"]["peak"]
    before = plan(*arguments, card=card)
    overrides = before["device"]["overrides"]
    assert not before["device"]["fits"] and any(each.startswith(offered) for each in overrides)
    after = plan(*arguments, *overrides, card=card)
    assert after["device"]["fits"] and after["device"]["overrides"] is None
    assert after["memory"]["peak"] == before["device"]["peak_with_overrides"]
    assert after["run"] == before["run"]


def test_nothing_is_offered_for_a_card_that_no_layout_fits(plan):
    device = plan(*toy(), card=100)["device"]
    assert not device["fits"] and device["overrides"] is None


@pytest.mark.system
def test_accumulation_that_changes_the_result_is_offered_with_a_warning(plan):
    arguments = "+experiment=infinity_tokenizer", "schedule.batch_size=256"
    found = plan(*arguments, card=0.1 * plan(*arguments)["memory"]["peak"])
    assert any("microbatches" in each for each in found["device"]["overrides"])
    assert "results differ" in " ".join(plan.err.split())


@pytest.mark.system
def test_attention_is_planned_with_linear_memory_and_all_of_its_products(plan, backend):
    def planned(tokens):
        model = "model=splice_transformer", "model={context:80,width:16,heads:2,blocks:1}"
        sizes = f"dataset.window={tokens - 80}", "schedule.batch_size=4"
        preset = "+experiment=splice_transformer", f"backend={backend}"
        return plan(*preset, *model, *sizes)

    short, long = planned(2048), planned(4096)
    assert 1.5 < long["memory"]["working"] / short["memory"]["working"] <= 2.2
    # What is not linear in the tokens: two products forward, four backward, and two recomputed.
    product = 2 * 4 * 16 * (4096**2 - 2 * 2048**2)
    assert 6 <= (long["flops_per_step"] - 2 * short["flops_per_step"]) / product <= 8.1


@pytest.mark.system
def test_an_estimate_that_the_compiled_step_contradicts_is_doubted(twinstep):
    arguments = "plan", *toy(*WIDE, "backend={devices:8,sharding:fsdp}"), "--compile"
    output = twinstep(*arguments, "--json")
    found = json.loads(output[output.index("{\n") :])
    estimated, compiled = found["memory"]["peak"], found["compiled"]["peak"]
    for room, doubted in ((estimated + compiled) / 2, True), (2 * compiled, False):
        output = twinstep(*arguments, "--device", f"{room / 0.75 / GIB:.9f}GB")
        assert "The run fits" in output and ("doubt" in output) == doubted


@pytest.mark.system
def test_weights_that_are_not_resharded_all_count(backend, plan):
    command = *toy(f"backend={backend}"), *WIDE, "backend={devices:2,sharding:fsdp}"
    freed, kept = (plan(*command, f"backend.reshard={each}")["memory"] for each in (True, False))
    assert freed["gathered"] < 2 * kept["weights"] < kept["gathered"]
