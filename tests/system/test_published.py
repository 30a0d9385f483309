"""`plan` on the published presets, with none of their data, weights or devices."""

import json
import sys

import pytest

from commands import Command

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
    "infinity_8b": 8_375_791_824,
    "infinity_tokenizer_256": 110_118_051,
    "infinity_tokenizer_mixed": 110_118_051,
    "infinity_tokenizer_8b": 81_624_209,
    "merlot_reserve_base": 316_412_163,
    "merlot_reserve_base_stage2": 316_412_163,
    "merlot_reserve_large": 853_117_955,
    "merlot_reserve_large_stage2": 853_117_955,
}
IN_CI = "mae_resnet_latent_256", "splice_hybrid", "infinity_8b", "merlot_reserve_base"
MEASURING = (
    "import resource, subprocess, sys; status = subprocess.call([sys.executable, *sys.argv[1:]]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(n, marks=getattr(pytest.mark, "system" if n in IN_CI else "learn"))
        for n in SIZES
    ],
)
def test_a_plan_has_the_published_size_and_takes_little_memory(preset, tmp_path):
    arguments = "plan", f"+experiment={preset}", "--json"
    arguments += ("backend.nodes=8", "backend.devices=8") * (preset == "infinity_8b")
    offline, prefix = {"HF_HUB_OFFLINE": "1"}, [sys.executable, "-c", MEASURING]
    output = Command(*arguments, cwd=tmp_path, env=offline, prefix=prefix).wait().output
    text, _, kilobytes = output[output.index("{\n") :].rpartition("}")
    plan = json.loads(text + "}")
    counts = plan["parameters"]
    # Papers count neither a discriminator nor a frozen tokenizer. UniTok's has a row of zeros.
    assert counts["updates"]["main"] + counts["frozen"] * ("unitok" in preset) == SIZES[preset]
    assert plan["flops_per_step"] and plan["memory"]["peak"] > plan["memory"]["state"]
    print(f"{preset}: {int(kilobytes) / 1e6:.2f} GB")
    assert int(kilobytes) < 2e9 / 1024
