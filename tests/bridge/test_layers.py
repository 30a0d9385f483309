"""The layers' operators agree with torch, in their values and in their gradients."""

import itertools

import pytest
import torch

from bridged import assert_agrees
from layer_cases import FAMILIES, made
from twinstep_bridge import lowering, registry


@pytest.fixture
def used(monkeypatch):
    """Collects the operators that are lowered."""
    found, lower = set(), lowering._lowered
    monkeypatch.setattr(lowering, "_lowered", lambda n, *x: found.add(n.target) or lower(n, *x))
    return found


def assert_all_agree(cases, dtype=torch.float32, **options):
    """Runs the cases in one compilation. Each has inputs of its own, so none hides another."""
    inputs = [made(each, dtype) for _, *each in cases]

    def together(*tensors):
        given, found = iter(tensors), []
        for (function, *_), own in zip(cases, inputs, strict=True):
            result = function(*itertools.islice(given, len(own)))
            found += result if isinstance(result, tuple) else [result]
        return torch.cat([each.flatten() for each in found if each.is_floating_point()]), *found

    assert_agrees(together, *itertools.chain(*inputs), **options)


@pytest.mark.system
@pytest.mark.parametrize("family", FAMILIES)
def test_every_operator_has_a_case_and_agrees_with_torch(family, used):
    assert_all_agree(family())
    module = f"twinstep_bridge.operators.{family.__name__}"
    own = {each for each in registry.built_in() if registry.lowering_of(each).__module__ == module}
    assert own and not own - used
