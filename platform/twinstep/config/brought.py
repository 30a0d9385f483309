"""Leaves to the user's classes the settings that they bring themselves."""

from collections.abc import Mapping
from typing import Any


def defer_to_users_code(values: dict[str, Any], choices: Mapping[str, Any]) -> None:
    """Fills the keys that `values` leaves unset and that its model or data decides."""
    dataset = values.get("dataset")
    if isinstance(dataset, dict) and "_target_" not in dataset and "train" in dataset:
        dataset["_target_"] = "twinstep.datasets.Splits"
