"""Variants' scores against a plain reading of SpliceAI's procedure."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from splice_cases import HEADER, data_lines, export, random_weights
from twinstep_zoo.splice import SpliceTransformer
from twinstep_zoo.splice.variants import vcf
from variant_cases import CNN, COMPLEMENT, FACTS, GENES, LETTERS, Twin, infos, of_every_kind, record


def plainly(line, twins, model):
    """Follows SpliceAI on strings, one allele at a time, and yields what each entry rests on."""
    _, at, _, ref, alts, *_ = line.split("\t")
    at, d, flank = int(at), model.distance, model.context // 2
    is_fixed = isinstance(model, SpliceTransformer)

    def predicted(bases, strand, rows):
        bases = bases[::-1].translate(COMPLEMENT) if strand == "-" else bases
        lead = FACTS["window"] // 2 - d if is_fixed else 0
        bases = bases[100 - d - lead - flank :][
            : (FACTS["window"] if is_fixed else rows) + 2 * flank
        ]
        x = np.array([[[base == each for each in "ACGT"] for base in bases]], np.int8)
        y = np.mean([t.call("classify", {"sequence": x})["probabilities"][0] for t in twins], 0)
        return y[lead:][:rows][:: -1 if strand == "-" else 1]

    for alt in alts.split(","):
        for name, (strand, exons) in GENES.items():
            if (start := exons[0][0]) <= at <= (end := exons[-1][1]):
                near = range(at - 100, at + 101)
                bases = "".join(LETTERS[n - 1] if start <= n <= end else "N" for n in near)
                n = len(alt) - len(ref)
                r = predicted(bases, strand, 2 * d + 1)
                a = predicted(bases[:100] + alt + bases[100 + len(ref) :], strand, 2 * d + 1 + n)
                peak, gap = [a[d : d + n + 1].max(0)] if n > 0 else [], [np.zeros(3)] * -n
                a = [*a[:d], *peak, *a[d + n + 1 :]] if peak else [*a[: d + 1], *gap, *a[d + 1 :]]
                yield alt, name, [sign * (a - r)[:, kind] for kind in (1, 2) for sign in (1, -1)]


def assert_scored_plainly(found, lines, twins, model):
    for line, info in zip(lines, infos(found), strict=True):
        entries = [each.split("|") for each in info.removeprefix("SpliceAI=").split(",")]
        for entry, (*label, changes) in zip(entries, plainly(line, twins, model), strict=True):
            assert entry[:2] == label
            for score, offset, change in zip(entry[2:6], entry[6:], changes, strict=True):
                assert float(score) == pytest.approx(change.max(), abs=0.00501), line
                assert change[int(offset) + model.distance] > change.max() - 1e-5, line
    assert len(set(infos(found))) == len(lines)


@pytest.mark.parametrize(
    "model",
    [
        CNN,
        replace(CNN, variant="port"),
        SpliceTransformer(context=20, width=8, distance=14, kernel_sizes=(3,), dilations=(2,)),
    ],
    ids=["paper", "port", "hybrid"],
)
def test_batches_give_the_scores_of_whole_windows(model, score):
    twin, lines = Twin(model), of_every_kind()
    assert_scored_plainly(score(lines, model=model, twin=twin), lines, [twin], model)


@pytest.mark.system
@pytest.mark.parametrize("layout", ["backend.devices=1", "backend={devices:2,sharding:fsdp}"])
def test_an_ensemble_averages_probabilities(backend, layout, files, twinstep, tmp_path):
    model = replace(CNN, variant="port")
    runs = [
        export(tmp_path / str(n), model, FACTS, random_weights(model, FACTS, n)) for n in (0, 1)
    ]
    lines, twins = of_every_kind(), [Twin(model, seed=n) for n in (0, 1)]
    Path("in.vcf").write_text("\n".join([*HEADER, *lines, record(120, ref="N")]))
    settings = f"backend={backend}", layout, *(f"model.{key}={each}" for key, each in files.items())
    said = twinstep("predict", *runs, "in.vcf", "-o", "out.vcf", *settings)
    assert_scored_plainly(data_lines(Path("out.vcf").read_text())[:-1], lines, twins, model)
    assert said.count("REF is N") == 1


@pytest.mark.system
def test_an_ensemble_averages_sites_too(files, twinstep, tmp_path):
    runs = [export(tmp_path / str(n), CNN, FACTS, random_weights(CNN, FACTS, n)) for n in (0, 1)]
    scores = []
    for members in (runs[:1], runs[1:], runs):
        settings = "model={threshold:0,strand:forward,site:donor}", "backend=lightning"
        twinstep("predict", *members, "genome.fa.gz", "-o", "out.bg", *settings)
        scores.append(np.loadtxt("out.bg", skiprows=1, usecols=3))
    assert np.abs(scores[0] - scores[1]).max() > 0.05
    np.testing.assert_allclose(scores[2], np.mean(scores[:2], 0), atol=1e-5)


def test_indels_of_many_lengths_share_few_calls_and_shapes(score, twin):
    lines = [record(at, 1 + at % 28) for at in range(110, 290)]
    lines += [record(at, alt=LETTERS[: 2 + at % 60]) for at in range(110, 290)]
    twin.shapes.clear()
    score(lines)
    assert len(twin.shapes) < len(lines) / 8
    assert len(set(twin.shapes)) <= 8


def test_chunks_order_and_call_size_change_no_score(score, twin, monkeypatch):
    lines = of_every_kind()[::-1]
    monkeypatch.setattr(vcf, "_CHUNK_LINES", 4)
    assert_scored_plainly(score(lines, alleles_per_call=1), lines, [twin], CNN)


def test_positions_that_cannot_see_a_variant_tie_exactly(score, twin):
    class Noisy:
        writes, facts, devices, on_cpu = True, FACTS, 1, True

        def call(self, method, batch):
            found = {name: np.full_like(a, 0.5) for name, a in twin.call(method, batch).items()}
            found["patched"] -= 1e-7
            return found

    for info in infos(score([record(150), record(450)], twin=Noisy())):
        assert info.endswith("|0.00|0.00|0.00|0.00|-14|-10|-14|-10")
