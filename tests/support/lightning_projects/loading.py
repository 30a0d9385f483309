"""Datasets, streams and samplers as people write them for torch."""

import itertools
import random
from collections import namedtuple

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils import data

SHARED = np.random.default_rng(0)
Pair = namedtuple("Pair", "left right")


class Jittered(data.Dataset):
    """Each example is its own index, plus noise from every kind of generator."""

    def __init__(self, size=22):
        self.size, self.transforms = size, [Noise()]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = [torch.rand(()).item(), np.random.rand(), random.random(), SHARED.random()]
        return torch.tensor([index, *noise, *self.transforms[0]()]).float(), index % 3


class Noise:
    def __init__(self):
        self.numpy, self.python, self.torch = (
            np.random.RandomState(),
            random.Random(),
            torch.Generator(),
        )

    def __call__(self):
        return self.numpy.rand(), self.python.random(), torch.rand((), generator=self.torch).item()


class Unseeded(Jittered):
    def __getitem__(self, index):
        return np.random.default_rng().random(8), 0


class Mixed:
    def __init__(self, split="train"):
        self.first = 0 if split == "train" else 50

    def __len__(self):
        return 8

    def __getitem__(self, index):
        picture = Image.new("L", (3, 2), self.first + index)
        return picture, {"name": f"é{index}", "pair": Pair(torch.ones(2), [index, 1.5])}


def row(number):
    return torch.tensor([number, random.random(), *torch.rand(6)]).float(), number % 3


class Counting(data.IterableDataset):
    """Knows nothing of workers or ranks, and shuffles its own list in place."""

    def __init__(self, size=21):
        self.numbers = list(range(size))

    def __iter__(self):
        random.shuffle(self.numbers)
        return map(row, self.numbers)


class Files(data.IterableDataset):
    """Divides files of unequal length among the workers, and perhaps among the ranks."""

    def __init__(self, lengths=(9, 1, 8, 3), by_rank=False):
        ends = np.cumsum([0, *lengths])
        self.files = [range(a, b) for a, b in itertools.pairwise(ends)]
        if by_rank and dist.is_initialized():
            self.files = self.files[dist.get_rank() :: dist.get_world_size()]

    def __iter__(self):
        info = data.get_worker_info()
        for file in self.files[info.id :: info.num_workers] if info else self.files:
            yield from map(row, map(int, file))


class Seeking(data.IterableDataset):
    """Can go straight to a position. `lag` makes that miss, as a lost shuffle buffer does."""

    made = 0

    def __init__(self, lag=0):
        self.next, self.lag = 0, lag

    def __iter__(self):
        while True:
            Seeking.made += 1
            self.next += 1
            yield row(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"] + self.lag


class Drawing(data.IterableDataset):
    def __iter__(self):
        return (row(int(SHARED.integers(1000))) for _ in range(30))


def hugging_face(shards):
    import datasets

    rows = datasets.Dataset.from_dict({"number": list(range(40))}).to_iterable_dataset(shards)
    shuffled = rows.shuffle(seed=0, buffer_size=6)
    return data.DataLoader(
        shuffled, 4, collate_fn=lambda rows: [np.array([[*r.values()] for r in rows])]
    )


def ragged(examples):
    """Cuts the batch to a width that depends on its examples, and draws at random."""
    rows, labels = data.default_collate(examples)
    return rows[:, : 2 + int(rows[0, 0]) % 3] + torch.rand(()) * 1e-3, labels


def weighted(size=22):
    dataset = Jittered(size)
    sampler = data.WeightedRandomSampler([1.0] * 3 + [0.0] * (size - 3), 10)
    return data.DataLoader(dataset, 4, sampler=sampler), data.DataLoader(dataset, 5)


def initialised():
    def shift(worker):
        data.get_worker_info().dataset.tensors[0].add_(100)

    dataset = data.TensorDataset(torch.arange(4.0))
    return (data.DataLoader(dataset, 4, num_workers=1, worker_init_fn=shift),) * 2


def distributed():
    dataset = Jittered()
    return data.DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, 2, 1))


def streamed(kind="Counting", batch_size=4, drop_last=False, num_workers=0, **more):
    options = {"drop_last": drop_last, "num_workers": num_workers}
    train, val = (globals()[kind](**more) for _ in range(2))
    return {"train": data.DataLoader(train, batch_size, **options), "val": data.DataLoader(val, 4)}
