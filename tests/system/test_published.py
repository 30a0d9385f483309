"""The published presets have their sizes and fit an 80 GB card, by a `plan` that has none
of their data, weights or devices.
"""

import itertools
import json
import re
import sys

import pytest

from commands import CHECKOUT, Command
from twinstep.planning.assumptions import LenientComposer

SIZES = {
    "mae_resnet_latent_256": 431_354_348,
    "mae_resnet_latent_640": 2_687_866_604,
    "mae_resnet_pixel_640": 2_689_069_992,
    "splice_paper_80": 93_251,
    "splice_paper_400": 185_187,
    "splice_paper_2000": 359_043,
    "splice_paper_10000": 696_739,
    "splice_port_80": 92_355,
    "splice_port_400": 184_291,
    "splice_port_2000": 358_147,
    "splice_port_10000": 695_843,
    "splice_transformer": 498_627,
    "splice_transformer_2": 548_611,
    "splice_perceiver": 498_627,
    "splice_hybrid": 869_251,
    "unitok_base": 317_502_660,
    "unitok_large": 820_298_692,
    "infinity_125m": 125_185_696,
    "infinity_361m": 361_633_792,
    "infinity_940m": 940_944_832,
    "infinity_2200m": 2_256_694_912,
    "infinity_4700m": 4_716_421_888,
    "infinity_2b": 2_204_564_032,
    "infinity_2b_512": 2_204_564_032,
    "infinity_2b_1024": 2_204_564_032,
    "infinity_finetune": 2_204_564_032,
    "infinity_8b": 8_375_791_824,
    "infinity_tokenizer_256": 110_118_051,
    "infinity_tokenizer_mixed": 110_118_051,
    "infinity_tokenizer_8b": 81_624_209,
    "merlot_reserve_base": 316_412_163,
    "merlot_reserve_base_stage2": 316_412_163,
    "merlot_reserve_large": 853_117_955,
    "merlot_reserve_large_stage2": 853_117_955,
    "merlot_reserve_vcr_base": 198_789_120,
    "merlot_reserve_vcr_large": 644_120_576,
    "merlot_reserve_tvqa_base": 286_882_560,
    "merlot_reserve_tvqa_large": 800_637_952,
}
IN_CI = "mae_resnet_pixel_640", "splice_hybrid", "infinity_8b", "merlot_reserve_base"
IN_CI_ON_LIGHTNING = "mae_resnet_latent_256", "mae_resnet_pixel_640", "splice_transformer"
MEASURING = (
    "import resource, subprocess, sys; status = subprocess.call([sys.executable, *sys.argv[1:]]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


def presets(in_ci):
    marks = {True: pytest.mark.system, False: pytest.mark.learn}
    return pytest.mark.parametrize(
        "preset", [pytest.param(n, marks=marks[n in in_ci]) for n in SIZES]
    )


def header(preset):
    lines = (CHECKOUT / f"conf/experiment/{preset}.yaml").read_text().splitlines()
    return "\n".join(itertools.takewhile(lambda line: line.startswith("#"), lines))


def stated_layout(preset):
    """The `backend.*` overrides in the command with which the preset's file opens."""
    return re.findall(r"backend\.\w+=\w+", header(preset))


def fitting_plan(preset, backend, cwd, prefix=()):
    """Plans the stated command, checks that it fits, and returns the output after the plan."""
    arguments = f"+experiment={preset}", f"backend={backend}", *stated_layout(preset)
    flags, offline = ("--json", "--device", "h100"), {"HF_HUB_OFFLINE": "1"}
    output = Command("plan", *arguments, *flags, cwd=cwd, env=offline, prefix=prefix).wait().output
    text, _, rest = output[output.index("{\n") :].rpartition("}")
    plan = json.loads(text + "}")
    print(f"{preset} on {backend}: {plan['memory']['peak'] / 2**30:.1f} GiB a device")
    assert plan["device"]["fits"], plan["device"]
    assert plan["flops_per_step"] and plan["memory"]["peak"] > plan["memory"]["state"]
    counts = plan["parameters"]
    # Papers count neither a discriminator nor a frozen tokenizer. UniTok's has a row of zeros.
    assert counts["updates"]["main"] + counts["frozen"] * ("unitok" in preset) == SIZES[preset]
    return rest


@pytest.mark.system
def test_every_preset_states_its_devices_and_has_loader_workers():
    composer = LenientComposer()
    for preset in SIZES:
        layout = stated_layout(preset)
        assert any(each.startswith("backend.devices=") for each in layout), preset
        assert composer.config([f"+experiment={preset}", *layout]).dataset.workers, preset


@presets(IN_CI)
def test_a_preset_has_its_size_and_fits_on_jax_and_planning_takes_little_memory(preset, tmp_path):
    kilobytes = fitting_plan(preset, "jax", tmp_path, [sys.executable, "-c", MEASURING])
    print(f"{preset}: {int(kilobytes) / 1e6:.2f} GB")
    assert int(kilobytes) < 2e9 / 1024


@presets(IN_CI_ON_LIGHTNING)
def test_a_preset_has_its_size_and_fits_on_lightning(preset, tmp_path):
    fitting_plan(preset, "lightning", tmp_path)
