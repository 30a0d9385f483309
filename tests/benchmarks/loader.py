"""JPEGs to random 224×224 crops, against torch's `DataLoader` with Pillow, on the same cores."""

import itertools
import math
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from contest import Contender, contest, ready, report, timed
from PIL import Image

from twinstep.data.batches import Share, TrainBatches
from twinstep.data.images.folder import ImageFolder
from twinstep.data.prefetch import prefetched

SIDE, BATCH, FILES = 224, 8, 512
WORKERS = len(os.sched_getaffinity(0))
SIZES = {"loader": (1280, 854), "loader/500x375": (500, 375)}


def photographs(size):
    """Mosaics of scikit-learn's two photographs, so that every pixel is a real one."""
    from sklearn.datasets import load_sample_images

    one, other = load_sample_images().images
    mosaic = np.concatenate([np.hstack([one, other]), np.hstack([other, one])])
    (folder := Path(tempfile.mkdtemp(), "pictures")).mkdir()
    for number in range(FILES):
        if number < 16:
            pixels = np.roll(mosaic, (53 * number, 80 * number), (0, 1))[: size[1], : size[0]]
            Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90)
        else:
            (folder / f"{number}.jpg").hardlink_to(folder / f"{number % 16}.jpg")
    return folder


def take_turns_on(stream):
    """Only what is decoded within a turn counts, and nothing is decoded outside one."""

    def read(batches):
        for _ in itertools.islice(stream, batches):
            pass

    while True:
        read(4 * WORKERS)
        seconds = timed(lambda: read(12 * WORKERS))
        time.sleep(seconds / 3)
        report(seconds / (12 * WORKERS * BATCH))


def unchanged(batch, draws):
    return batch


def ours(folder):
    dataset = ImageFolder(root=str(folder), image_size=SIDE, cache=tempfile.mkdtemp())
    batches = TrainBatches(dataset.open().train, unchanged, Share(BATCH), 0, 10**6)
    with prefetched(batches, workers=WORKERS) as stream:
        take_turns_on(stream)


class Crops:
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return 10**6

    def __getitem__(self, number):
        image = Image.open(self.paths[number % FILES]).convert("RGB")
        width = height = math.inf
        while width > image.width or height > image.height:
            area = image.width * image.height * random.uniform(0.2, 1)
            aspect = (4 / 3) ** random.uniform(-1, 1)
            width, height = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), 0


def theirs(folder):
    from torch.utils.data import DataLoader

    options = {"num_workers": WORKERS, "multiprocessing_context": "fork"}
    take_turns_on(iter(DataLoader(Crops(folder), BATCH, shuffle=True, **options)))


def loader():
    for key, size in SIZES.items():
        folder = photographs(size)
        with ready(Contender(ours, folder), Contender(theirs, folder)) as both:
            yield contest(key, *both, fewest=8)
