"""Exports the types that models and datasets are written against, and the Python API.

The other public modules are `caching`, `callbacks`, `datasets`, `errors`, `files`, `images`,
`settings`, `terminal` and `weights`. What a module lists in `__all__` is public, and the rest is
internal.
"""

import importlib
from typing import TYPE_CHECKING

from twinstep import compat
from twinstep.contracts.callbacks import Callback, Evaluator
from twinstep.contracts.capabilities import (
    Conversion,
    Converted,
    CustomMetrics,
    DataRequirements,
    Prediction,
    Predictor,
    PretrainedWeights,
    TrainingRules,
)
from twinstep.contracts.data import Batch, Data, Dataset, Facts, Source
from twinstep.contracts.draws import Draws
from twinstep.contracts.model import Definition
from twinstep.contracts.outputs import Carry, Knobs, Outputs, Ratio
from twinstep.errors import RunError, UsageError

__all__ = [
    "Batch",
    "Best",
    "Callback",
    "Carry",
    "Conversion",
    "Converted",
    "CustomMetrics",
    "Data",
    "DataRequirements",
    "Dataset",
    "Definition",
    "Draws",
    "Evaluation",
    "Evaluator",
    "Facts",
    "Knobs",
    "Outputs",
    "Prediction",
    "Predictor",
    "PretrainedWeights",
    "Ratio",
    "Run",
    "RunError",
    "RunGroup",
    "Series",
    "Source",
    "Spread",
    "TrainingRules",
    "UsageError",
    "find_runs",
    "group_runs",
    "load_flax",
    "load_torch",
    "open_run",
    "save_report",
    "train",
]

compat.install()

if TYPE_CHECKING:
    from twinstep.api import (
        Run,
        RunGroup,
        find_runs,
        group_runs,
        load_flax,
        load_torch,
        open_run,
        save_report,
        train,
    )
    from twinstep.results.comparison import Spread
    from twinstep.results.curves import Series
    from twinstep.results.records import Best
    from twinstep.training.evaluation import Evaluation
else:

    def __getattr__(name: str) -> object:
        """Imports the Python API on demand, since it loads Hydra and loader workers need none."""
        if name not in __all__:
            raise AttributeError(f"module 'twinstep' has no attribute {name!r}")
        home = "training.evaluation" if name == "Evaluation" else "api"
        return getattr(importlib.import_module(f"twinstep.{home}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
