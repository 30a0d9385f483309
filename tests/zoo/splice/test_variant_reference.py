"""SpliceAI's own scores, from the command, with its stand-in predictors rebuilt as our CNN."""

import gzip

import numpy as np
import pytest

from references import Reference
from splice_cases import data_lines, export, shapes_of
from twinstep_zoo.splice import SpliceCnn
from twinstep_zoo.splice.definition import BN_EPS

pytestmark = pytest.mark.reference
REFERENCE = Reference("splice_variants")
CASE = REFERENCE.json


def stand_in(folder, kernel, bias):
    """One unit holds the kernel, and a second one, which adds zero, supplies the context."""
    context, size = CASE["predictors"]["context_length"], CASE["predictors"]["kernel_size"] | 1
    kernel = np.pad(kernel, [(0, size - len(kernel)), (0, 0), (0, 0)])  # Our kernels are odd.
    rest = (context - 2 * (size - 1)) // 4
    units = {"kernel_sizes": (size, 3 if rest else 1), "dilations": (1, rest or 1)}
    model = SpliceCnn(context=context, width=6, **units)
    facts = {"window": 1, "max_context": context}
    w = {name: np.zeros(shape, np.float32) for name, shape in shapes_of(model, facts).items()}
    for norm in (name.removesuffix("running_var") for name in w if name.endswith("running_var")):
        w[f"{norm}weight"][:], w[f"{norm}running_var"][:] = 1, 1 - BN_EPS["paper"]
    w["trunk.init_conv.weight"][:4, :, 0] = np.eye(4)
    # The logits pass the ReLU as their positive and negative parts, and the skip cancels the input.
    w["trunk.units.0.conv1.weight"][:, :4] = np.concatenate([kernel.T, -kernel.T])
    w["trunk.units.0.conv2.weight"][:, :, size // 2] = np.eye(6)
    w["trunk.skips.0.weight"][..., 0], w["trunk.init_skip.weight"][..., 0] = np.eye(6), -np.eye(6)
    w["head.weight"][..., 0], w["head.bias"][:] = np.hstack([np.eye(3), -np.eye(3)]), bias
    return export(folder, model, facts, w)


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    tensors = REFERENCE.tensors(CASE["predictors"]["file"].removesuffix(".safetensors"))
    members = sorted({name.partition("/")[0] for name in tensors})
    assert len(members) == CASE["predictors"]["count"]
    return [stand_in(folder / m, tensors[f"{m}/kernel"], tensors[f"{m}/bias"]) for m in members]


@pytest.mark.system
@pytest.mark.parametrize("run", CASE["runs"], ids=lambda run: run["output"])
def test_variant_scores_equal_the_originals(run, backend, ensemble, twinstep, tmp_path):
    files = [f"model.{key}={REFERENCE.folder / CASE[key]}" for key in ("genome", "annotation")]
    settings = [f"model.{key}={run[key]}" for key in ("distance", "mask")]
    arguments = REFERENCE.folder / CASE["input"], "-o", "out.vcf.gz", f"backend={backend}"
    said = twinstep("predict", *ensemble, *arguments, *files, *settings)
    found = gzip.decompress((tmp_path / "out.vcf.gz").read_bytes()).decode()
    assert data_lines(found) == data_lines((REFERENCE.folder / run["output"]).read_text())
    assert f"Scored {run['annotated_records']:,} of {run['records']:,} records" in said
