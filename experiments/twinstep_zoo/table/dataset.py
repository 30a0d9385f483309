"""Defines the dataset that `dataset=table` selects. pyarrow is imported only when it is used."""

from dataclasses import dataclass

from twinstep import Data, Dataset
from twinstep.datasets import check_present
from twinstep.errors import import_extra
from twinstep_zoo.table.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Table(Settings, Dataset):
    """Gives batches of `features`, float32 of width `num_features`, and of `label`."""

    def check(self) -> None:
        import_extra("pyarrow", "tables")
        if self.root is not None:
            check_present("root", self.root)

    def open(self) -> Data:
        self.check()
        from twinstep_zoo.table.opening import open_table

        return open_table(self)
