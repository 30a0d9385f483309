"""Variants against a plain reading of SpliceAI's procedure, and the files that they come in."""

import gzip
import io
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pysam
import pytest

from references import Bench
from splice_cases import HEADER, TABLE_HEADER, data_lines, export, random_weights, settings_of
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.config.serialization import training_settings
from twinstep_zoo.splice import SpliceCnn, SpliceTransformer
from twinstep_zoo.splice.variants import assembly, vcf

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


@pytest.fixture(scope="module")
def twin():
    return Twin(CNN)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    masked = LETTERS[:140] + LETTERS[140:400].lower() + LETTERS[400:]
    Path("genome.fa.gz").write_bytes(gzip.compress(f">chr1\n{masked}\n>chrM\n{LETTERS}\n".encode()))
    rows = [
        f"{name}\t{contig}\t{strand}\t{exons[0][0] - 1}\t{exons[-1][1]}\t"
        f"{''.join(f'{a - 1},' for a, _ in exons)}\t{''.join(f'{b},' for _, b in exons)}\n"
        for contig in ("1", "MT", "2")
        for name, (strand, exons) in GENES.items()
    ]
    Path("genes.txt").write_text(TABLE_HEADER + "".join(rows))
    return {"genome": str(tmp_path / "genome.fa.gz"), "annotation": str(tmp_path / "genes.txt")}


@pytest.fixture
def score(files, twin):
    def call(lines=None, source="in.vcf", output="out.vcf", model=CNN, twin=twin, **settings):
        if lines is not None:
            Path(source).write_text("\n".join([*HEADER, *lines]) + "\n")
        replace(model, **files | settings).predict(twin, [source], Path(output))
        return data_lines(Path(output).read_text()) if output.endswith(".vcf") else None

    return call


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


def of_every_kind():
    """Crowded and lone edits on both strands, with deletions past the window and a gene's ends."""
    lines = [record(at, alt="A,C,GT,TR") for at in (101, 102, 104, 310, 311, 499)]
    lines += [record(at, length) for at in (150, 325, 490) for length in (1, 2, 14, 17, 28)]
    return lines + [record(at, alt=LETTERS[:length]) for at in (200, 440) for length in (8, 9, 17)]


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


def test_everything_else_is_copied_as_it_was(score, capsys):
    header = [
        HEADER[0],
        "##source=é tool",
        '##INFO=<ID=SpliceAI,Number=.,Type=String,Description="">',
    ]
    header += ['##INFO=<ID=AF,Number=A,Type=Float,Description="">', *HEADER[1:]]
    kept = "AF=0.123456789;SpliceAI_old=1;FLAG"
    lines = [
        record(at, info=f"SpliceAI=old;{kept}").replace("\t.\t.\t", "\t50.00\tq\t")
        for at in (150, 20)
    ]
    Path("in.vcf").write_text("\n".join(header + lines))
    (new,) = infos(score([record(150)], source="other.vcf"))
    assert score() == [
        lines[0].replace(f"SpliceAI=old;{kept}", f"{kept};{new}"),
        lines[1].replace("SpliceAI=old;", ""),
    ]
    *others, declared, columns = Path("out.vcf").read_text().splitlines()[:-2]
    assert [*others, columns] == header[:2] + header[3:]
    assert declared.startswith("##INFO=<ID=SpliceAI,Number=.,Type=String,")
    assert "no score now: 2" in capsys.readouterr().err


def test_names_cases_and_odd_alleles(score):
    ref, others = LETTERS[149], "*,<DEL>,A[2:5[,]2:5]A,.A,A-"
    lines = [record(150, alt="N", contig=name) for name in ("1", "chr1", "MT", "chrM")]
    lines += [record(150, alt="n", ref=ref.lower()), record(150, alt=f"{others},E")]
    *found, symbolic = infos(score([*lines, record(150, alt=others)]))
    assert [each[9] for each in found] == list("NNNNnE")
    assert len({each[10:] for each in found}) == 1
    assert symbolic == "."


def test_packed_and_resaved_files_give_the_same(score):
    expected, text = score(of_every_kind()), Path("in.vcf").read_text()
    Path("gzip.vcf.gz").write_bytes(gzip.compress(text.encode()))
    pysam.tabix_compress("in.vcf", "bgzip.vcf.gz")
    Path("windows.vcf").write_text(text.replace("\n", " \r\n") + "\r\n", "utf-16")
    Path("full.vcf").write_text(text.replace("#CHROM", "##contig=<ID=1>\n#CHROM"))
    with (
        pysam.VariantFile("full.vcf") as a,
        pysam.VariantFile("in.bcf", "wb", header=a.header) as b,
    ):
        for each in a:
            b.write(each)
    for source in ("gzip.vcf.gz", "bgzip.vcf.gz", "windows.vcf", "in.bcf"):
        assert score(source=source) == expected
    for source in ("bgzip.vcf.gz", "in.bcf"):
        Path(source).write_bytes(Path(source).read_bytes()[:-28])
        with pytest.raises(UsageError, match="cut short"):
            score(source=source)


def test_a_packed_output_can_be_indexed(score):
    expected = score([record(150), record(450)])
    score(output="out.vcf.gz")
    with pysam.TabixFile(pysam.tabix_index("out.vcf.gz", preset="vcf")) as indexed:
        assert list(indexed.fetch("1", 400, 500)) == expected[1:]


def test_a_pipe_is_scored_as_it_comes(score, monkeypatch):
    expected = score([record(150), record(151)])
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(Path("in.vcf").read_bytes() + b"1\tx\n"))
    os.close(writer)
    monkeypatch.setattr(vcf, "_CHUNK_LINES", 2)
    monkeypatch.setattr("sys.stdout", out := io.StringIO())
    with os.fdopen(reader) as stdin, pytest.raises(UsageError, match="standard input, line 6, 1:x"):
        monkeypatch.setattr("sys.stdin", stdin)
        score(source="-", output="-")
    assert [line for line in out.getvalue().splitlines() if line.startswith("1\t")] == expected


@pytest.mark.parametrize("form", ["gtf", "gff3"])
def test_gtf_and_gff3_score_as_the_table_does(form, score):
    rows = []
    for name, (strand, exons) in {**GENES, "IN;NER": ("+", [(240, 250)])}.items():
        key, span = name.replace(";", "%3B"), (exons[0][0], exons[-1][1])
        kinds = [("gene", span, f"ID=g{key};Name={key}")] if form == "gff3" else []
        for n, parts in enumerate([exons, exons[:1]]):
            if form == "gff3":
                kinds.append(("mRNA", span, f"ID=t{key}{n};Parent=g{key};Name=other"))
            link = f'gene_id "g"; transcript_id "{name}{n}"; gene_name "{name}";'
            kinds += [("exon", at, link if form == "gtf" else f"Parent=t{key}{n}") for at in parts]
        rows += [f"1\t.\t{k}\t{a}\t{b}\t.\t{strand}\t.\t{more}\n" for k, (a, b), more in kinds]
    Path("genes.gff").write_text("".join(rows))
    lines = of_every_kind()
    assert score(lines, mask=True, annotation="genes.gff") == score(mask=True) != score()
    (nested,) = infos(score([record(245)], annotation="genes.gff"))
    assert [entry.split("|")[1] for entry in nested.split(",")] == ["PLUS", "IN%3BNER"]


def test_the_genome_and_the_genes_are_read_once_and_again_when_they_change(score, monkeypatch):
    expected = score([record(150)])
    with monkeypatch.context() as patch:
        patch.setattr(assembly, "unpacked", None)
        patch.setattr(assembly, "read_transcripts", None)
        assert score() == expected
    Path("genome.fa.gz").write_text(f">1\n{'N' * 600}\n")
    assert infos(score()) == ["."]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (record(150).replace("150", "1e2"), "1:1e2: POS should be a whole number"),
        (record(150).replace("\t", " "), "1:150: there are 1 tab-separated columns"),
        (record(150) + "\t1/1", "1:150: there are 11 tab-separated columns, but the header has 10"),
        (record(150, ref="A,C", alt="A"), "1:150: REF should be one or more bases"),
        (record(150, alt="A,"), "1:150: ALT should be alleles"),
        (record(150).replace("\t.\t.\t", "\thigh\t.\t"), "1:150: QUAL should be a number"),
        (record(150).replace("0/1", "x/1"), "1:150: a sample does not fit FORMAT"),
        (HEADER[0], "a header line follows"),
    ],
)
def test_a_malformed_line_is_refused_before_any_scoring(line, cause, score, twin, monkeypatch):
    twin.shapes.clear()
    monkeypatch.setattr(vcf, "_CHUNK_LINES", 1)
    Path("out.vcf").write_text("earlier")
    with pytest.raises(UsageError, match=f"in.vcf, line 6, .*{cause}"):
        score([record(150), "", line])
    assert not twin.shapes
    assert Path("out.vcf").read_text() == "earlier"
    assert not list(Path().glob(".out*"))


def test_faults_are_named_with_their_place_and_then_counted(score, capsys):
    lines = [record(150, ref="NN"), record(150, contig="2"), record(900, ref="A")]
    lines += [record(150, 29), record(150, alt=".")] + [record(20), record(20, contig="=x")] * 500
    assert set(infos(score(lines, skipped="skipped.tsv"))) == {"."}
    said = capsys.readouterr().err
    for expected in (
        f"in.vcf, line 4, 1:150: REF is NN, but the genome has {LETTERS[149:151]}",
        "in.vcf, line 5, 2:150: the genome has no contig 2",
        "in.vcf, line 6, 1:900: REF is A, but the genome ends at 600",
        "in.vcf, line 7, 1:150: REF has 29 bases",
        "in.vcf, line 8, 1:150: there is no ALT",
        "missing from the genome: 501 of 1,005",
        "Left out 2 genes on contigs that the genome lacks: 2.",
        "No record was scored",
    ):
        assert said.count(expected) == 1
    assert len(said.splitlines()) < 20
    table = Path("skipped.tsv").read_text().splitlines()
    assert (len(table), table[-1]) == (506, "1008\t'=x\t20\tthe genome has no contig =x")


def test_an_allele_past_the_limit_is_named_and_the_others_are_scored(score, capsys):
    assert infos(score([record(150, alt=f"{'A' * 65_537},N")]))[0].startswith("SpliceAI=N|")
    assert "line 4, 1:150: an allele has over 65,536 bases" in capsys.readouterr().err


def test_another_build_is_refused(score, capsys, monkeypatch):
    shifted = [record(at, ref=LETTERS[at + 6]) for at in range(110, 150)]
    with pytest.raises(UsageError, match=r"of 40 REFs differ .* another build"):
        score(shifted, skipped="skipped.tsv")
    assert not Path("out.vcf").exists()
    wrong = sum(LETTERS[at + 6] != LETTERS[at - 1] for at in range(110, 150))
    assert Path("skipped.tsv").read_text().count("REF is") == wrong
    with Path("in.vcf").open() as stdin, pytest.raises(UsageError, match="another build"):
        monkeypatch.setattr("sys.stdin", stdin)
        score(source="-")
    assert len(score(shifted, max_mismatch=1)) == 40
    with pytest.raises(UsageError, match=r"lie on NC_1, but .* has chr1, chrM"):
        score([record(150, contig="NC_1")] * 10)
    Path("in.vcf").write_text("\n".join([HEADER[0], "##contig=<ID=1,length=700>", *HEADER[1:]]))
    assert score() == []
    assert "1 has 700 bases and not 600" in capsys.readouterr().err
    Path("genes.txt").write_text(Path("genes.txt").read_text() * 5)
    score([])
    assert "of 20 introns read GT..AG" in capsys.readouterr().err


def test_a_file_is_judged_as_a_whole(score, monkeypatch):
    """The mitochondrion comes first in hg19, and is not the one that most callers use."""
    monkeypatch.setattr(vcf, "_CHUNK_LINES", 10)
    lines = [record(20, ref="AAAAAAAA", contig="chrM")] * 10 + [record(20)] * 10 + [record(150)]
    assert infos(score(lines))[-1].startswith("SpliceAI=")


@pytest.mark.parametrize(("ref", "alt"), [("N", "<DEL>"), ("-", "A"), (".", "A")])
def test_a_placeholder_for_ref_tells_nothing_of_the_build(ref, alt, score, capsys):
    *placeholders, scored = infos(score([record(150, ref=ref, alt=alt)] * 12 + [record(150)]))
    assert (set(placeholders), scored[:9]) == ({"."}, "SpliceAI=")
    assert f"line 4, 1:150: REF is {ref}, but the genome has" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"genome": None}, "needs model.genome=FASTA"),
        ({"annotation": "grch38"}, "grch38.txt are in spliceai/annotations"),
        ({"output": "in.vcf"}, "would be overwritten"),
        ({"skipped": "genes.txt"}, "would be overwritten"),
        ({"skipped": "genes.txt/skipped.tsv"}, "cannot be written"),
        ({"output": "out.bcf"}, "should end in .vcf or .vcf.gz"),
        ({"source": "genes.txt"}, "genes.txt is not a VCF"),
        ({"model": SpliceTransformer(context=20)}, "Use at most 30"),
    ],
)
def test_a_wrong_command_is_refused(arguments, cause, score):
    Path("in.vcf").write_text("\n".join(HEADER))
    with pytest.raises(UsageError, match=cause):
        score(**arguments)


def test_the_settings_are_no_part_of_a_runs_identity():
    given = "genome:a,annotation:b,distance:9,mask:true,max_mismatch:1,skipped:c,alleles_per_call:2"
    plain, changed = (
        training_settings(Composer().config(["+experiment=splice", *more]).model, "model.")
        for more in ([], [f"model={{{given}}}"])
    )
    assert plain == changed
