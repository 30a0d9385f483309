"""Datasets with more splits than two, and evaluators for them."""

from dataclasses import dataclass, replace

import numpy as np
from toy import Points

from twinstep.datasets import Arrays


@dataclass(frozen=True, kw_only=True)
class ThreeWay(Points):
    """Cuts the toy's 101 held-out points into 37 for `val`, 41 for `test` and 23 for `hard`."""

    val_is_test: bool = False
    with_hard: bool = False

    def open(self):
        data = super().open()
        columns = data.val.read(np.arange(101), None)

        def part(first, end):
            return Arrays({name: each[first:end] for name, each in columns.items()})

        return replace(
            data,
            val=part(0, 37),
            further={"test": lambda: part(37, 78), "hard": lambda: part(78, 101)},
            val_is_test=self.val_is_test,
            val_sets={"hard": part(78, 101)} if self.with_hard else {},
        )


@dataclass(frozen=True)
class Size:
    name: str = "size"

    def __call__(self, evaluation):
        return {self.name: len(evaluation.data.val)}
