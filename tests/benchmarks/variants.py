"""Scoring a VCF in batches, against scoring it one variant at a time.

The baseline is SpliceAI's procedure on the same twin, with the same reader and writer: the whole
windows of the reference and of one allele, in one call. The variants are scattered, so few share
a reference.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from contest import Contender, contest, ready, take_turns

from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.contracts.tensors import Lazy
from twinstep.inference.request import member
from twinstep.inference.trained import Trained
from twinstep.runs.exports import write_export
from twinstep_zoo.splice import SpliceCnn
from twinstep_zoo.splice.data.annotation import read_genes
from twinstep_zoo.splice.data.fasta import LETTERS
from twinstep_zoo.splice.data.genes import one_hot
from twinstep_zoo.splice.data.genome import FLY
from twinstep_zoo.splice.variants.annotate import Annotator
from twinstep_zoo.splice.variants.assembly import open_assembly

GENOME = FLY / "chr2R.2M-7M.fa.gz"
WORKLOADS = {"": (SpliceCnn(context=80, width=16), 1500), "/10000": (SpliceCnn(context=10_000), 12)}
"""The model of `+experiment=splice` and the published one, each with its number of records."""
LONGEST_INDEL = 6


@dataclass
class OneAtATime:
    predictor: object
    model: SpliceCnn
    longest_allele = LONGEST_INDEL + 1

    def predict(self, edits):
        """Windows are padded to one length, so that JAX compiles a single program."""
        rows, context = 2 * self.model.distance + 1, self.model.context
        length = rows + context + LONGEST_INDEL
        for edit in edits:
            first = edit.centre - (rows + context) // 2
            both = np.stack([edit.bases.read(first, first + length), edit.read(first, length)])
            found = self.predictor.call("classify", {"sequence": one_hot(both)})["probabilities"]
            yield edit, found[0, :rows], found[1, : rows + edit.growth]


def write_genes(path):
    """One transcript for each locus, as in SpliceAI's table."""
    with path.open("w") as table:
        for g in read_genes(FLY / "scipio.gff.gz")[0]:
            sides = [",".join(str(intron[side]) for intron in g.introns) for side in (0, 1)]
            print(g.name, 0, g.sequence, g.strand, g.start, g.end, *sides, sep="\t", file=table)


def write_vcf(path, genes, count):
    """Four in five are SNVs, and the others are insertions and deletions."""
    rng, lines = np.random.default_rng(0), {}
    with open_assembly(GENOME, genes) as assembly:
        ((contig, record),) = assembly.records.items()
        while len(lines) < count:
            if assembly.genes_at(contig, at := int(rng.integers(6000, record.length - 6000))):
                n = 1 + int(rng.integers(1, LONGEST_INDEL + 1))
                bases = "".join(LETTERS[code] for code in assembly.codes(contig, at, n))
                snv = bases[0], rng.choice([each for each in "ACGT" if each != bases[0]])
                ref, alt = [(bases, bases[0]), (bases[0], bases), *[snv] * 8][rng.integers(10)]
                lines[at] = f"{contig}\t{at}\t.\t{ref}\t{alt}\t.\t.\t.\n"
    header = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
    path.write_text(header + "".join(lines[at] for at in sorted(lines)))


def write_weights(folder, model):
    from twinstep_lightning.modules import tensor_shapes

    rng, facts = np.random.default_rng(0), {"window": 5000, "max_context": model.context}
    weights = {
        name: Lazy.of(np.float32(model.initial(name, shape, rng) * ("running_mean" not in name)))
        for name, shape in tensor_shapes(lambda: model.torch(facts)).items()
    }
    settings = {"_target_": "twinstep_zoo.splice.SpliceCnn", **to_dict(model)}
    write_export(folder, {"model": settings, "facts": facts}, weights, None)


def scorer(way, backend, folder):
    overrides = [f"backend={backend}", f"model.genome={GENOME}"]
    overrides.append(f"model.annotation={folder / 'genes.txt'}")
    _, chosen = member(Composer(), str(folder / "export"), None, overrides, False)
    predictor = Trained(chosen).load_for_prediction("auto")
    model = predictor.definition
    engine = {
        "batched": model.engine(predictor),
        "original": OneAtATime(predictor, model),
    }[way]
    annotator = Annotator(engine, model, model.context, writes=True)
    return lambda: annotator.run([str(folder / "in.vcf")], folder / f"{way}.vcf")


def score(*arguments):
    take_turns(scorer(*arguments))


def scores_in(path):
    infos = [line.split("\t")[7] for line in path.read_text().splitlines() if line[0] != "#"]
    return np.array([entry.split("|")[2:6] for info in infos for entry in info.split(",")], float)


def variants(backends=("jax", "lightning")):
    for name, (model, count) in WORKLOADS.items():
        folder = Path(tempfile.mkdtemp())
        write_genes(folder / "genes.txt")
        write_vcf(folder / "in.vcf", folder / "genes.txt", count)
        write_weights(folder / "export", model)
        for backend in backends:
            ways, key = ("batched", "original"), f"variants/{backend}{name}"
            with ready(*(Contender(score, way, backend, folder) for way in ways), warmup=0) as both:
                yield contest(key, *both, unit="ms a record", scale=1e3 / count, fewest=5)
            ours, theirs = (scores_in(folder / f"{way}.vcf") for way in ways)
            np.testing.assert_allclose(ours, theirs, atol=0.011)
