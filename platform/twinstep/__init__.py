"""Twinstep's framework-free core: what models and datasets are written against, and the API."""

from typing import TYPE_CHECKING

from twinstep.data.dataset import Batch, Data, Dataset
from twinstep.data.draws import Draws
from twinstep.errors import RunError, UsageError
from twinstep.model.definition import Definition
from twinstep.model.outputs import Carry, Knobs, Ratio

__all__ = [
    "Batch",
    "Carry",
    "Data",
    "Dataset",
    "Definition",
    "Draws",
    "Knobs",
    "Ratio",
    "Run",
    "RunError",
    "Series",
    "UsageError",
    "find_runs",
    "load_flax",
    "load_torch",
    "open_run",
    "save_report",
    "train",
]

if TYPE_CHECKING:
    from twinstep.api import Run, find_runs, load_flax, load_torch, open_run, save_report, train
    from twinstep.results.curves import Series
else:

    def __getattr__(name: str) -> object:
        """The API brings Hydra with it, which loader workers have no use for."""
        if name not in __all__:
            raise AttributeError(f"module 'twinstep' has no attribute {name!r}")
        from twinstep import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
