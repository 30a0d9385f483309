"""Forwards the names of earlier releases to their present places, so that old programs still run.

All moved names are listed here. New code imports from the public modules.
"""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

MOVED = {
    "config.reading": {
        "as_number": "settings:as_number",
        "read": "settings:from_dict",
        "slots": "settings:fields_of",
    },
    "config.types": {"*": "contracts.settings"},
    "config.writing": {"flatten": "settings:flatten", "plain": "settings:to_dict"},
    "data.columns": {"Mapped": "caching:MappedArray"},
    "data.dataset": {
        "*": "contracts.data",
        "Arrays": "datasets:Arrays",
        "fingerprint": "datasets:fingerprint",
    },
    "data.draws": {"*": "contracts.draws", "key": "datasets:stable_hash"},
    "data.images": {
        "find_images": "images:find_images",
        "read_for_prediction": "images:read_for_prediction",
    },
    "data.images.aspects": {"nearest": "images:nearest_ratio"},
    "data.images.files": {"listed": "caching:indexed_listing"},
    "data.index": {
        "Builder": "caching:IndexBuilder",
        "Built": "caching:IndexContents",
        "evenly": "caching:evenly_spaced",
    },
    "data.meter": {"Meter": "caching:Meter"},
    "data.order": {"*": "data.shuffling"},
    "data.tree": {"composed": "files:normalised_name", "entries": "files:visible_entries"},
    "data.twemoji": {"entries": "images:twemoji_pictures"},
    "inference.loaded": {"Loaded": "training.predictor:LoadedModel"},
    "model.definition": {"*": "contracts.capabilities", "Definition": "contracts.model:Definition"},
    "model.names": {"matches": "weights:name_matches"},
    "model.outputs": {"*": "contracts.outputs"},
    "model.tensors": {
        "*": "contracts.tensors",
        "Index": "weights:Slices",
        "open_safetensors": "weights:open_safetensors",
    },
    "parity.probe": {"*": "contracts.probe"},
    "planning.sketch": {"Sketch": "contracts.cost_model:CostModel"},
    "results.spreadsheets": {"as_text": "files:spreadsheet_text"},
    "runs.files": {"*": "host.files"},
    "training.backend": {"*": "contracts.backend"},
    "training.evaluation": {
        "*": "training.evaluations",
        "Evaluator": "contracts.callbacks:Evaluator",
    },
}
"""Maps each released module's names to their present places. `*` stands for all other names."""


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "twinstep" or module not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Forwarding(spec.loader, MOVED[module])
        return spec


class _Forwarding(Loader):
    """Loads the module if it still exists, and looks up what it lacks in its new homes."""

    def __init__(self, real: Loader | None, homes: dict[str, str]) -> None:
        self._real, self._homes = real, homes

    def exec_module(self, module: ModuleType) -> None:
        def forwarded(name: str) -> Any:
            whole = self._homes.get("*") and importlib.import_module(f"twinstep.{self._homes['*']}")
            if name == "__all__":  # `import *` asks for this.
                names = {*self._homes, *vars(module), *(vars(whole) if whole else ())}
                return sorted(each for each in names if not each.startswith(("_", "*")))
            if name in self._homes:
                return pkgutil.resolve_name(f"twinstep.{self._homes[name]}")
            if whole and not name.startswith("_"):
                return getattr(whole, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = forwarded
        if self._real and module.__spec__:
            module.__loader__ = module.__spec__.loader = self._real
            self._real.exec_module(module)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
