"""Sets of tar shards whose samples can be told apart, and the batches that training takes."""

import numpy as np

from pictures import encoded, noise, tar, write
from twinstep.data.batches import Share
from twinstep.data.captions import decode_captions
from twinstep.data.shuffling import Format2Seed
from twinstep.data.streamed import StreamedBatches, streamed

CAPTIONED = "twinstep.data.images.captioned.dataset.Captioned"


def shard(number, samples, padding=0, mode="w"):
    """Each caption is `SHARD/SAMPLE`. `padding` adds bytes after each picture's end."""
    members = {}
    for n in range(samples):
        members[f"{n:04}.png"] = encoded(noise(1000 * number + n, 8, 8)) + bytes(padding)
        members[f"{n:04}.txt"] = f"{number}/{n}"
    return tar(members, mode)


def shard_set(root, sizes, padding=0):
    return write(root, {f"s-{n:03}.tar": shard(n, size, padding) for n, size in enumerate(sizes)})


def unchanged(batch, draws):
    return batch | {"drawn": draws.uniform("x")}


def take(data, steps, share, start=0, position=None, phase_at=lambda step: "train", seed=0):
    """Returns one rank's batches, and its position after them."""
    parts = data.train, unchanged, share, Format2Seed(seed), start + steps, data.stream, phase_at
    gather = lambda own: [own]  # noqa: E731
    with streamed(StreamedBatches(*parts), start, position, 0, gather, lambda _: False) as feed:
        return [next(feed) for _ in range(steps)], feed.position()


def on_layout(data, steps, size, ranks=1, microbatches=1, **options):
    """Returns the global batches that all ranks make together, and their merged position."""
    shares = [Share(size, rank, ranks, microbatches) for rank in range(ranks)]
    found, positions = zip(*(take(data, steps, each, **options) for each in shares), strict=True)
    back = np.argsort(np.concatenate([each.rows for each in shares]))
    batches = [
        {name: np.concatenate([own[name] for own in parts])[back] for name in parts[0]}
        for parts in zip(*found, strict=True)
    ]
    return batches, data.stream.merged(positions)


def captions(batches):
    return [caption for batch in batches for caption in decode_captions(batch["caption"])]


def assert_equal_batches(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_equal(ours, theirs)
