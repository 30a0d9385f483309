"""Parses lengths as people write them: `100`, `2epochs`, `10%` or `rest`."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from twinstep.config.validation import as_number
from twinstep.errors import UsageError

Unit = Literal["steps", "epochs", "%", "rest"]
_UNITS: dict[str, Unit] = {
    "": "steps",
    "step": "steps",
    "steps": "steps",
    "ep": "epochs",
    "epoch": "epochs",
    "epochs": "epochs",
    "%": "%",
}


@dataclass(frozen=True)
class Length:
    amount: float
    unit: Unit

    @classmethod
    def from_setting(cls, value: Any, key: str) -> "Length":
        text = str(value).strip().lower()
        if text == "rest":
            return REST
        match = re.fullmatch(r"(.*[\d.])\s*([a-z%]*)", text)
        amount = as_number(match[1]) if match else None
        if not match or amount is None or match[2] not in _UNITS:
            raise UsageError(f"{key}={value} is not a length. Write 100, 2epochs, 10% or rest.")
        if amount < 0:
            raise UsageError(f"{key}={value} is negative. Write 100, 2epochs, 10% or rest.")
        if _UNITS[match[2]] == "steps" and amount != int(amount):
            raise UsageError(
                f"{key}={value} is not a whole number of steps. Did you mean {amount * 100:g}%?"
            )
        return cls(amount, _UNITS[match[2]])

    def to_setting(self) -> int | str:
        if self.unit == "steps":
            return int(self.amount)
        return "rest" if self.unit == "rest" else f"{self.amount:.15g}{self.unit}"

    def __str__(self) -> str:
        return str(self.to_setting())


REST = Length(0, "rest")
