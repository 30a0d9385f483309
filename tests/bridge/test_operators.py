"""Compares the operators with eager torch, over shapes, types and edge values."""

import math

import jax
import numpy as np
import pytest
import torch

from bridged import both_ways
from operator_cases import CASES, DERIVED, cases_of
from twinstep_bridge import internals, lowering, registry

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "prims": torch.ops.prims}
NAMES |= {name: getattr(torch, name) for name in ("fft", "linalg", "special")}
TOLERANCES = {torch.bfloat16: 2**-7, torch.float16: 2**-10}
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 1e-6, 100.0]
EDGES += [math.inf, -math.inf, math.nan]
DIFFERENT_AT_EDGES = {
    "x * b": "XLA selects, so that NaN times False is 0.",
    "p.polygamma(1)": "At a pole, torch gives a large number.",
    "(p / 4 - 8.875).detach().polygamma(2)": "At minus infinity, torch gives NaN.",
    "(p.detach() * 3).sum(dtype=torch.int64)": "An infinity's or a NaN's integer is undefined.",
    "(x * 9).long()": "An infinity's or a NaN's integer is undefined.",
    "(x * 9).to(torch.int8)": "An infinity's or a NaN's integer is undefined.",
    "p.detach().igamma(p.detach() + 1)": "With two infinite arguments, torch gives NaN.",
    "p.detach().igammac(p.detach() + 1)": "With two infinite arguments, torch gives NaN.",
}
DIFFERENT_IN_TYPE = {
    ("special.i0e(x)", "float16"): "torch's kernel is less exact.",
    ("x.detach().view(torch.int32)", "int64"): "It is refused.",
    ("x.nan_to_num(1.0, 2.0, -2.0)", "complex64"): "torch's decomposition raises.",
}
GENERAL = ["elementwise", "comparisons", "reductions", "sorting", "creation", "shapes", "indexing"]


def tensors(shape=(3, 4), dtype=torch.float32):
    generator, count = torch.Generator().manual_seed(0), math.prod(shape)
    x, y, p = torch.rand(3, *shape, generator=generator) * 1.8 - 0.9
    n, m = torch.randint(-7, 8, (2, *shape), generator=generator)
    i = torch.randint(3, shape, generator=generator) % max(min(shape, default=1), 1)
    b = (torch.randperm(count, generator=generator) < count // 2).view(shape)
    if dtype.is_complex:
        x, y = torch.complex(x, y), torch.complex(p, x)
    elif not dtype.is_floating_point:
        x, y, p = (x * 4).long(), (y * 4).long(), (p * 4).abs().long()
    tested = {"x": x.to(dtype), "y": y.to(dtype), "p": (p + 1.25).to(dtype)}
    return tested | {"n": n, "m": m + (m == 0), "i": i, "b": b}


class Scope(dict):
    def __missing__(self, name):
        self[name] = eval(DERIVED[name], NAMES, self)
        return self[name]


def evaluated(case, scope):
    return internals.tensors_in(eval(case, NAMES, scope))


def accepted(cases, given):
    """Leaves out the cases that torch itself refuses for these tensors."""

    def runs(case):
        try:
            return evaluated(case, Scope(given))
        except (RuntimeError, IndexError, TypeError, ValueError):
            return False

    return list(filter(runs, cases))


def differences(cases, given, gradients=False):
    """Runs all cases in one trace, and names those whose results are not torch's."""
    labels = []

    def all_cases(*values):
        scope = Scope(zip(given, values, strict=True))
        found = [(case, each) for case in cases for each in evaluated(case, scope)]
        labels[:], results = zip(*found, strict=True)
        # Without a copy, torch's own gradient of as_strided_scatter would read its neighbour's.
        parts = [each.ravel() * 1 for each in results if each.requires_grad]
        return torch.cat(parts) if gradients and parts else torch.zeros(()), *results

    theirs, ours = both_ways(all_cases, *given.values(), gradients=gradients)
    assert ours[1].keys() == theirs[1].keys()
    assert all(np.isfinite(each).all() for each in theirs[1].values()), "NaN would hide a fault."
    labels += [f"the gradient of {name}" for name in theirs[1]]
    expected, found = ([*results[1:], *slopes.values()] for results, slopes, _ in (theirs, ours))
    tolerance = TOLERANCES.get(given["x"].dtype, 5e-5)
    return [
        f"{label}: {mine[~close][:4]} for {torchs[~close][:4]} at {np.flatnonzero(~close)[:4]}"
        for label, torchs, mine in zip(labels, expected, found, strict=True)
        if not (close := agreement(torchs, mine, tolerance)).all()
    ]


def agreement(expected, found, tolerance):
    assert found.shape == expected.shape
    assert found.dtype == jax.dtypes.canonicalize_dtype(expected.dtype)
    if expected.dtype.kind in "biu":
        return found == expected
    found, expected = found.astype(np.complex128), expected.astype(np.complex128)
    return np.isclose(found, expected, tolerance, tolerance / 4, equal_nan=True)


def operators_in(family):
    files = (family, "operands") if family == "elementwise" else (family,)
    return {
        each
        for each in registry.built_in()
        if registry.lowering_of(each).__module__.rpartition(".")[2] in files
    }


@pytest.mark.system
@pytest.mark.parametrize("family", CASES)
def test_each_operator_has_a_case_and_agrees_with_torch(family, monkeypatch):
    used, lowered = set(), lowering._lowered

    def noting(node, *arguments):
        # Only the nodes that a compared result or gradient depends on are lowered.
        used.update((node.target, node.target.overloadpacket))
        return lowered(node, *arguments)

    monkeypatch.setattr(lowering, "_lowered", noting)
    assert not differences(cases_of(family), tensors(), gradients=True)
    # A constant's operator is replaced in any trace that also writes in place.
    assert not differences(["x[[0, 2]]"], tensors())
    assert operators_in(family)
    assert not sorted(map(str, operators_in(family) - used))


@pytest.mark.learn
@pytest.mark.parametrize("family", GENERAL)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int64", "uint8", "bool", "complex64"])
def test_other_types(family, dtype):
    if (family, dtype) == ("sorting", "complex64"):
        pytest.skip("Complex numbers have no order.")
    given = tensors(dtype=getattr(torch, dtype))
    cases = [each for each in of_the_tested(family) if (each, dtype) not in DIFFERENT_IN_TYPE]
    assert not differences(accepted(cases, given), given)


@pytest.mark.learn
@pytest.mark.parametrize("family", GENERAL)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (3, 1, 4)], ids=str)
def test_other_shapes(family, shape):
    given = tensors(shape)
    assert not differences(accepted(of_the_tested(family), given), given)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("elementwise", marks=pytest.mark.system),
        *(pytest.param(each, marks=pytest.mark.learn) for each in GENERAL[1:4]),
    ],
)
def test_every_pair_of_edge_values(family):
    x, y = (each.contiguous() for each in torch.meshgrid(*[torch.tensor(EDGES)] * 2, indexing="ij"))
    given = tensors(x.shape) | {"x": x, "y": y, "p": y}
    cases = [each for each in of_the_tested(family) if each not in DIFFERENT_AT_EDGES]
    assert not differences(accepted(cases, given), given)


def test_a_number_is_added_to_bf16_without_being_rounded_first():
    x = torch.linspace(0, 1, 32, dtype=torch.bfloat16)
    (theirs, *_), (ours, *_) = both_ways(lambda x: (torch.zeros(()), (x - 8.9).float()), x)
    assert theirs[1].tolist() == (x.float() - 8.875).bfloat16().tolist()
    np.testing.assert_allclose(ours[1], x.float() - 8.9, rtol=2**-8)
    assert np.any(ours[1] != theirs[1]), "The manual lists this as a difference."


def of_the_tested(family):
    """Returns the cases that the type and values of `x`, `y` and `p` bear on."""
    return [each for each in cases_of(family) if {*"xyp"} & {*compile(each, "", "eval").co_names}]
