"""Chooses the parameters that Muon trains."""

import re
from collections.abc import Collection

from twinstep.contracts.matrices import MatrixAxes
from twinstep.contracts.muon_config import MuonConfig
from twinstep.contracts.optimization import ModuleSpec
from twinstep.errors import UsageError, listing
from twinstep.model.names import select

_HEAD = re.compile(r"(\w+_)?(heads?|classifier|logits|readout)|score|unembed\w*", re.IGNORECASE)
_LAST = re.compile(r"fc|(\w+_)?out|(out|output|final|last)(_\w+)?", re.IGNORECASE)
_BLOCK = re.compile(r"\d$|attn|attention", re.IGNORECASE)
"""Finds the name of a module whose `out` or `fc2` is a hidden layer."""


def muon_matrices(
    settings: MuonConfig,
    module_spec: ModuleSpec,
    offered: Collection[str],
    fixed: Collection[str],
    key: str,
) -> dict[str, MatrixAxes]:
    """Returns the hidden layers' matrices, with the changes that `settings` asks for.

    `offered` names the parameters that no other optimizer has.
    """
    shapes, known = module_spec.parameters, module_spec.matrices

    def selected(patterns: Collection[str], key: str) -> set[str]:
        chosen: set[str] = set()
        for pattern in patterns:
            matched = select(shapes, [pattern], key).intersection(offered)
            if not (found := {name for name in matched if len(shapes[name]) > 1}):
                raise UsageError(f"{key}: {pattern!r} matches no matrix that muon could train.")
            chosen |= found
        return chosen

    excluded = selected(settings.exclude, f"{key}.muon.exclude")
    included = selected(settings.include, f"{key}.muon.include")
    if both := sorted(included & excluded):
        raise UsageError(f"{key}.muon.include and exclude both select {listing(both)}.")
    chosen = (known.keys() - output_weights(module_spec, fixed) - excluded) | included
    return {name: known.get(name) or MatrixAxes.outputs_first(len(shapes[name])) for name in chosen}


def output_weights(module_spec: ModuleSpec, fixed: Collection[str]) -> set[str]:
    """Recognises the weights of the model's output layers.

    It goes by names, which both twins share. The order in which they create layers may differ.
    """
    layers = {
        name: name.split(".")[:-1]
        for name, axes in module_spec.matrices.items()
        # Further axes stack the layers of a scan, which are hidden.
        if name not in fixed and sum(map(len, axes)) == len(module_spec.parameters[name])
    }
    last = _last_of_their_series(layers)
    outer = {n for n in last if not any(map(_BLOCK.search, layers[n][:-1]))}
    named = {n for n in last if _HEAD.fullmatch(_own_name(layers[n]))}
    named |= {n for n in outer if _LAST.fullmatch(_own_name(layers[n]))}
    numbered = {n for n in outer if layers[n] and layers[n][-1][-1].isdigit()}
    return named or {n for n in numbered if len(module_spec.parameters[n]) == 2} or numbered


def _own_name(path: list[str]) -> str:
    """Returns a layer's name. A member of a list or a `Sequential` has its container's."""
    return next((part for part in reversed(path) if not part.isdigit()), "")


def _last_of_their_series(layers: dict[str, list[str]]) -> set[str]:
    """Leaves out each layer that has a sibling with a higher number, as `fc1` has in `fc2`."""
    series: dict[str, tuple[int, str]] = {}
    for name, path in layers.items():
        numbered = re.fullmatch(r"(.*?)(\d+)", ".".join(path))
        stem, number = (numbered[1], int(numbered[2])) if numbered else (name, 0)
        series[stem] = max(series.get(stem, (number, name)), (number, name))
    return {name for _, name in series.values()}
