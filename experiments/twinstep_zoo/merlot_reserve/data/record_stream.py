"""Reads TFRecord files from start to end without an index, for the platform's lanes."""

import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from twinstep import UsageError, shards
from twinstep_zoo.merlot_reserve.data.record import BrokenFile, Place, Record, places_in

MAX_FILE_BYTES = 2**40
"""Spaces the windows' starts: each is its first record's number times this, plus its offset.

So a run that continues in the middle of a file can still name a record by its number.
"""
_OF_PICTURES = "keys_without_picture", "held_out_repeats"


@dataclass(frozen=True)
class RecordShards:
    """Is the `ShardReader` of TFRecord files. Its samples are `Record`s."""

    locations: Sequence[str]
    sizes: Sequence[int]
    window_bytes: int
    retries: int

    def __post_init__(self) -> None:
        for location, size in zip(self.locations, self.sizes, strict=True):
            if size >= MAX_FILE_BYTES:
                raise UsageError(f"{location} has 1 TiB or more, which is not streamed. Split it.")

    def __len__(self) -> int:
        return len(self.locations)

    def windows(
        self, shard: int, start: int, closing: threading.Event
    ) -> Generator[shards.Window, None, None]:
        location, size, damage = self.locations[shard], self.sizes[shard], None
        first = Place(location, *divmod(start, MAX_FILE_BYTES))
        records: list[Record] = []
        try:
            with self._opened(location, size, closing) as file:
                for place, length in places_in(file, size, first):
                    if place.offset - first.offset >= self.window_bytes:
                        yield shards.Window(_start(first), records, place.offset - first.offset)
                        first, records = place, []
                    records.append(Record(place, file.read(length)))
        except BrokenFile as error:
            damage = str(error)
        except OSError as error:
            raise UsageError(f"{location} cannot be read: {error.strerror}.") from None
        yield shards.Window(_start(first), records, size - first.offset, damage=damage)

    def _opened(self, location: str, size: int, closing: threading.Event) -> IO[bytes]:
        if shards.is_url(location):
            return shards.opened(location, size, self.retries, closing)
        return Path(location).open("rb")


class RecordLanes(shards.Lanes):
    def counts(self, position: Any) -> dict[str, float]:
        """Leaves out the counts that only shards of pictures keep."""
        return {n: each for n, each in super().counts(position).items() if n not in _OF_PICTURES}


def _start(place: Place) -> int:
    return place.number * MAX_FILE_BYTES + place.offset
