"""Reads a user's table as a dataset, and learns one of its columns from the others."""

from twinstep_zoo.table.dataset import Table
from twinstep_zoo.table.definition import TableMlp
from twinstep_zoo.table.prediction import read_features

__all__ = ["Table", "TableMlp", "read_features"]
