"""Provides annotations for settings, and converts settings to and from dictionaries."""

from twinstep.config.fields import fields_of
from twinstep.config.serialization import flatten, to_dict
from twinstep.config.validation import as_number, from_dict
from twinstep.contracts.settings import (
    OPERATIONAL,
    Amount,
    Count,
    DataPath,
    Folder,
    Fraction,
    NameOrFolder,
    Patterns,
    Positive,
    SettingError,
    Within,
)

__all__ = [
    "OPERATIONAL",
    "Amount",
    "Count",
    "DataPath",
    "Folder",
    "Fraction",
    "NameOrFolder",
    "Patterns",
    "Positive",
    "SettingError",
    "Within",
    "as_number",
    "fields_of",
    "flatten",
    "from_dict",
    "to_dict",
]
