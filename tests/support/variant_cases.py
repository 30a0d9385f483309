"""A small genome with two genes, its VCF records, and a twin to score them with."""

import numpy as np

from references import Bench
from splice_cases import random_weights, settings_of
from twinstep_zoo.splice import SpliceCnn

LETTERS = "".join(np.random.default_rng(0).choice(list("ACGT"), 600))
GENES = {"PLUS": ("+", [(101, 160), (221, 330)]), "MINUS": ("-", [(301, 360), (421, 500)])}
UNITS = {"kernel_sizes": (3, 3, 1, 3, 3), "dilations": (1, 1, 1, 2, 1)}
CNN = SpliceCnn(context=20, width=8, distance=14, **UNITS)
FACTS = {"window": 61, "max_context": 20}
COMPLEMENT = str.maketrans("ACGT", "TGCA")


def record(at, length=1, alt=None, contig="1", info=".", ref=None):
    ref = ref or LETTERS[at - 1 :][:length]
    alt = alt or ref[0].translate(COMPLEMENT)
    return f"{contig}\t{at}\t.\t{ref}\t{alt}\t.\t.\t{info}\tGT\t0/1"


def infos(lines):
    return [line.split("\t")[7] for line in lines]


class Twin:
    writes, facts, devices, on_cpu = True, FACTS, 1, True

    def __init__(self, model, backend="lightning", seed=0):
        weights, self.shapes = random_weights(model, FACTS, seed), []
        self.bench = Bench(backend, FACTS, weights, model=settings_of(model))

    def call(self, method, batch):
        self.shapes.append(tuple(each.shape for each in batch.values()))
        return self.bench.predict(method, batch)


def of_every_kind():
    """Crowded and lone edits on both strands, with deletions past the window and a gene's ends."""
    lines = [record(at, alt="A,C,GT,TR") for at in (101, 102, 104, 310, 311, 499)]
    lines += [record(at, length) for at in (150, 325, 490) for length in (1, 2, 14, 17, 28)]
    return lines + [record(at, alt=LETTERS[:length]) for at in (200, 440) for length in (8, 9, 17)]
