"""Annotations and genomes as they are really published."""

import gzip
import pickle
import re
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from twinstep import Draws, UsageError
from twinstep.data.released import format_1_rules
from twinstep_zoo.splice import FruitFly, Genome
from twinstep_zoo.splice.data.annotation import read_genes

GENES = {
    "a": ("chr1", "+", [(11, 40), (71, 100), (141, 160)]),
    "b": ("chr1", "-", [(201, 230), (281, 300)]),
    "c": ("chr2", "-", [(5, 50), (91, 120), (151, 170)]),
    "d": ("chr2", "+", [(251, 290)]),
}


def chromosomes():
    rng = np.random.default_rng(0)
    letters = {name: rng.choice(list("ACGT"), 400) for name in ("chr1", "chr2")}
    for name, strand, exons in GENES.values():
        for (_, end), (start, _) in zip(exons, exons[1:], strict=False):  # noqa: RUF007
            ends = [end, end + 1, start - 3, start - 2]
            letters[name][ends] = list("GTAG" if strand == "+" else "CTAC")
    letters["chr1"][20:24] = "N"
    return {name: "".join(each) for name, each in letters.items()}


def fasta(width=60, spell=str):
    return "".join(
        f">{name} a description\n" + re.sub(f"(.{{1,{width}}})", r"\1\n", spell(letters))
        for name, letters in chromosomes().items()
    )


def gff(kind="exon", attributes='gene_id "{0}"; transcript_id "{0}.1";', shift=(0, 0), genes=GENES):
    return "".join(
        f"{sequence}\tsource\t{kind}\t{start + shift[0]}\t{end + shift[1]}\t.\t{strand}\t.\t"
        f"{attributes.format(name, start)}\n"
        for name, (sequence, strand, exons) in genes.items()
        for start, end in exons
    )


def table(package=False):
    lines = ["#NAME\tCHROM\tSTRAND\tTX_START\tTX_END\tEXON_START\tEXON_END"] * package
    for name, (sequence, strand, exons) in GENES.items():
        starts, ends = [f"{s - package}," for s, _ in exons], [f"{e}," for _, e in exons]
        lists = (starts, ends) if package else (ends[:-1], starts[1:])
        cells = [name, *["0"] * (not package), sequence, strand, starts[0][:-1], ends[-1][:-1]]
        lines.append("\t".join([*cells, *map("".join, lists)]))
    return "\n".join(lines) + "\n"


def genome(folder, sequences=None, annotation=None, **settings):
    folder.mkdir(exist_ok=True)
    for name, content in {"genome": sequences or fasta(), "genes": annotation or gff()}.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    settings = {"window": 64, "max_context": 8, "validation_fraction": 0} | settings
    return Genome(fasta=str(folder / "genome"), annotation=str(folder / "genes"), **settings)


def everything(source):
    rows = np.arange(len(source))
    return source.read(rows, Draws(0, "train", 0, rows))


def blocks(text):
    """Many gzip members and an empty last one, as bgzip writes them."""
    return b"".join(gzip.compress(text[i : i + 99].encode()) for i in range(0, len(text) + 99, 99))


GFF3 = "##gff-version 3\n" + gff(attributes="ID=e{1};Parent={0}.1")
SPANS = {name: (s, strand, [(e[0][0], e[-1][1])]) for name, (s, strand, e) in GENES.items()}
ANNOTATIONS = {
    "gff3": gff("mRNA", "ID={0}.1", genes=SPANS) + GFF3,
    "unsorted": "".join(np.random.default_rng(0).permutation(gff().splitlines(True))),
    "comments": "#!build 1\ntrack name=x\n" + gff().replace("\n", "\n###\n\n"),
    "trailing fasta": GFF3 + "##FASTA\n" + fasta(),
    "gzip": gzip.compress(gff().encode()),
    "bgzip": blocks(gff()),
    "crlf and bom": gff().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": gff().encode("utf-16"),
    "only cds": gff("CDS", 'transcript_id "{0}"'),
    "cds inside exons": gff() + gff("CDS", shift=(3, -3)),
    "cds beside utr": gff("CDS", shift=(4, 0))
    + gff(
        "five_prime_UTR",
        genes={n: (s, t, [(a, a + 3) for a, _ in e]) for n, (s, t, e) in GENES.items()},
    ),
    "matches": gff("cDNA_match", "ID=m{0};Target={0} 1 30 +"),
    "match parts": gff("protein_match", "ID={0}", genes=SPANS)
    + gff("match_part", "ID={1};Parent={0}"),
    "alignments beside genes": GFF3 + gff("cDNA_match", "ID=m{0}", shift=(2, 2)),
    "hints beside genes": gff() + gff(attributes="grp=gi|27;pri=4", shift=(2, 2)),
    "gff2": gff(attributes='Transcript "{0}.1" ; Note "x"'),
    "gff2 sequences": gff("coding_exon", "Sequence {0}"),
    "exons with their own ids": gff(attributes="ID=e{1};gene_id={0}"),
    "placeholders": gff(attributes='gene_id "{0}"; transcript_id "NA";'),
    "snap": re.sub(r"exon(?=\t(11|201|5)\t)", "Einit", gff(attributes="snap.{0}")),
    "shared exons": gff(attributes="Parent={0}.1,{0}.2"),
    "1 for chr1": gff().replace("chr", ""),
    "numbers from R and pandas": gff().replace("\t100\t", "\t1e+02\t").replace("1\t4", "1.0\t4"),
    "spaces": gff().replace("\t", " "),
    "table": table(),
    "quoted table": "name\tparalog\n" + re.sub(r"(\d[\d,]*,)", r'"\1"', table()),
    "table from pandas": table().replace("\t0\t", "\t0.0\t"),
    "package table": table(package=True),
}
FASTAS = {
    "lower case": fasta(spell=str.lower),
    "iupac": fasta(spell=lambda letters: letters.replace("NNNN", "RyKw")),
    "rna": fasta(spell=lambda letters: letters.replace("T", "U")),
    "one line": fasta(width=999).rstrip(),
    "crlf and blank lines": fasta().replace("\n", " \r\n\r\n").encode("utf-8-sig"),
    "gzip": gzip.compress(fasta().encode()),
    "bgzip": blocks(fasta()),
    "1 for chr1": fasta().replace("chr", ""),
    "inside a gff3": GFF3 + "##FASTA\n" + fasta(),
}


def test_labels_sit_on_the_exonic_base_beside_each_intron(tmp_path, capsys):
    batch = everything(genome(tmp_path).open().train)
    assert "4 genes, 5 introns, 100.00% GT..AG" in capsys.readouterr().out
    letters = np.array(list("NACGT"))[batch["sequence"] @ np.arange(1, 5)]
    after = [
        "".join(letters[w, 4 + at + 1 :][:2]) for w, at in np.argwhere(batch["labels"][..., 2])
    ]
    before = ["".join(letters[w, : 4 + at][-2:]) for w, at in np.argwhere(batch["labels"][..., 1])]
    assert (after, before) == (["GT"] * 5, ["AG"] * 5)
    assert batch["labels"].sum() == 150 + 100 + 166  # d has no intron, and so no labels


@pytest.mark.parametrize(
    "files",
    [{"annotation": each} for each in ANNOTATIONS.values()]
    + [{"sequences": each} for each in FASTAS.values()],
    ids=[*ANNOTATIONS, *(f"fasta {name}" for name in FASTAS)],
)
def test_every_form_gives_the_same_windows(files, tmp_path):
    clean, found = genome(tmp_path / "clean").open(), genome(tmp_path / "other", **files).open()
    np.testing.assert_equal(everything(found.train), everything(clean.train))
    assert found.fingerprint == clean.fingerprint


def test_isoforms_become_one_gene_with_the_sites_of_all(tmp_path):
    isoforms = {
        "a": ("chr1", "+", [(11, 40), (71, 100)]),
        "a2": ("chr1", "+", [(81, 100), (141, 160)]),
    }
    (gene,) = genome(tmp_path, annotation=gff(genes=isoforms)).open().train.genes
    assert (gene.start, gene.end, gene.introns) == (11, 160, ((40, 71), (100, 141)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"annotation": gff().replace("chr", "NC_0")}, "names differ.*NC_01.*chr1"),
        ({"annotation": gff(shift=(200, 200))}, "ends at 500, but chr1 has 400"),
        ({"annotation": gff(shift=(-1, 0))}, "0.0% of 5 introns.*starts count from 0"),
        ({"annotation": gff(shift=(-1, -1))}, "coordinates count from 0"),
        ({"annotation": gff(shift=(17, 17))}, "another assembly"),
        ({"annotation": gff().translate(str.maketrans("+-", "-+"))}, "strands are swapped"),
        ({"annotation": gff(attributes="ID=e{1}")}, "None of .* has an intron"),
        ({"annotation": gff(attributes=".")}, "Parent or transcript_id.*9 rows that name no"),
        ({"annotation": gff("gene")}, "no exon, CDS or alignment match rows, only gene"),
        ({"annotation": gff().replace("\t71\t", "\t7.1E1\t")}, "line 2: column 4"),
        ({"annotation": gff()[:-50]}, "line 9: a row should have nine columns"),
        ({"annotation": table().replace("71,", "")}, "line 1: .* not 2 and 1"),
        ({"annotation": "chr1\t10\t40\tname\t0\t+\n"}, "not GTF, GFF3 or a SpliceAI table"),
        ({"annotation": "# nothing\n"}, "holds no annotation"),
        ({"annotation": gzip.compress(gff().encode())[:-20]}, "cut short"),
        ({"sequences": gff()}, "is not FASTA"),
        ({"sequences": fasta() + fasta()}, "two sequences named chr1"),
        ({"sequences": ">protein\nMKEL\n"}, "base 3 of protein is 'E'"),
        ({"sequences": b"PK\x03\x04"}, "zip archive"),
        ({"test": ("chr3",)}, "dataset.test: chr3 should be a sequence"),
        ({"test": ("chr1:350-400",)}, "no gene starts in chr1:350-400"),
        ({"test": ("1", "2")}, "No gene with an intron is left for training"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(files, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        genome(tmp_path, **files).open()


def test_a_part_of_the_genome_is_used_with_a_warning(tmp_path, capsys):
    data = genome(tmp_path, fasta().partition(">chr2")[0]).open()
    assert [gene.name for gene in data.train.genes] == ["a", "b"]
    assert "Left out 2 genes on sequences that the genome lacks: chr2" in capsys.readouterr().err


def test_a_split_never_cuts_a_gene_or_parts_overlapping_ones(tmp_path):
    annotation = gff(genes=GENES | {"antisense": ("chr1", "-", [(150, 190)])})
    data = genome(tmp_path, None, annotation, test=("1:1-20",), evaluate="test").open()
    assert [gene.name for gene in data.val.genes] == ["a", "antisense"]
    assert [gene.name for gene in data.train.genes] == ["b", "c", "d"]


def test_the_test_leaves_out_paralogs(tmp_path):
    annotation = table().replace("b\t0", "b\t1").replace("c\t0", "c\t1")
    data = genome(tmp_path, None, annotation, test=("chr1",), evaluate="test").open()
    assert [[gene.name for gene in each.genes] for each in (data.train, data.val)] == [
        ["c", "d"],
        ["a"],
    ]


def test_the_fly_has_its_known_counts_and_disjoint_splits(capsys):
    fly = FruitFly(test=("chr2R:4000001-5000000",))
    data, test = fly.open(), replace(fly, evaluate="test").open()
    assert "627 genes, 2,576 introns, 99.07% GT..AG" in capsys.readouterr().out
    assert (len(test.val.genes), test.fingerprint) == (91, data.fingerprint)
    assert everything(test.val)["labels"].sum((0, 1))[1:].tolist() == [372, 357]
    covered = np.zeros((3, 5_000_001), bool)
    for row, source in zip(covered, (data.train, data.val, test.val), strict=True):
        for gene in source.genes:
            row[gene.start : gene.end + 1] = True
    assert covered.sum(0).max() == 1
    assert replace(fly, split_seed=1).open().val.genes != data.val.genes


def test_thinning_keeps_every_site_and_draws_other_background_each_time():
    fly = FruitFly(window=500, max_context=0)
    whole, thinned = fly.open().train, replace(fly, background=0.1).open().train
    thinned, rows = pickle.loads(pickle.dumps(thinned)), np.arange(len(thinned))
    first, second = (thinned.read(rows, Draws(0, "train", 0, rows + n)) for n in (0, len(rows)))
    assert first["labels"][..., 1:].sum() == everything(whole)["labels"][..., 1:].sum()
    with_sites = first["labels"][..., 1:].any((1, 2))
    assert (~with_sites).sum() == round(0.1 * (len(whole) - with_sites.sum()))
    assert (first["sequence"] != second["sequence"]).any((1, 2))[~with_sites].mean() > 0.9


def test_the_cache_follows_edits_and_losses_and_stays_out_of_the_source(tmp_path):
    dataset = genome(tmp_path / "data", cache=str(tmp_path / "cache"))
    with ThreadPoolExecutor(4) as ranks:
        (before,) = {data.fingerprint for data in ranks.map(Genome.open, [dataset] * 4)}
    assert sorted(each.name for each in (tmp_path / "data").iterdir()) == ["genes", "genome"]
    expected = everything(dataset.open().train)
    shutil.rmtree(tmp_path / "cache/genomes")
    np.testing.assert_equal(everything(dataset.open().train), expected)
    (tmp_path / "data/genome").write_text(fasta().replace("NNNN", "ACGT"))
    assert dataset.open().fingerprint != before


def test_memory_does_not_grow_with_the_genome(tmp_path):
    dataset = genome(tmp_path, fasta() + ">large\n" + "ACGT" * 10_000_000)
    tracemalloc.start()
    try:
        everything(dataset.open().train)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def introns_in(folder, text, **options):
    (path := folder / "genes").write_text(text)
    genes, notes = read_genes(path, **options)
    return sorted(intron for gene in genes for intron in gene.introns), " ".join(notes)


TWO = {"a": ("c", "+", [(1, 10), (21, 30)]), "b": ("c", "+", [(101, 110), (121, 130)])}
TWO_SPANS = {"a": ("c", "+", [(1, 30)]), "b": ("c", "+", [(101, 130)])}
NUMBERED = re.sub(r"#(1|101)\b", "#A", gff(attributes='transcript_id "t"; #{1}', genes=TWO))
ONE_NAME = {
    "placeholder": gff("CDS", 'gene_id "{0}"; transcript_id "unknown_transcript_1"', genes=TWO),
    "numbers start again": re.sub(r"#\d+", "exon_number 2", NUMBERED).replace(
        "#A", "exon_number 1"
    ),
    "joined files": gff("mRNA", "ID=t", genes=TWO_SPANS) + gff(attributes="Parent=t", genes=TWO),
}


@pytest.mark.parametrize("text", ONE_NAME.values(), ids=ONE_NAME)
def test_loci_that_share_a_name_have_no_intron_between_them(text, tmp_path):
    introns, notes = introns_in(tmp_path, text)
    assert introns == [(10, 21), (110, 121)] and "Kept apart" in notes
    assert (30, 101) in introns_in(tmp_path, text, format_1=True)[0]


def test_rows_that_give_no_exon_are_counted(tmp_path):
    text = GFF3 + gff("tRNA", "ID=x{0}", genes=TWO_SPANS) + gff("repeat") + gff("gene", genes=SPANS)
    _, notes = introns_in(tmp_path, text)
    assert "2 transcripts that have no exon or CDS rows: xa, xb" in notes
    assert "9 rows that are not exons: 9 repeat." in notes
    assert "1 sites outside their gene: a" in introns_in(tmp_path, "a\t0\tc\t+\t1\t20\t10\t31")[1]


def test_a_copy_of_a_training_gene_is_held_out_only_by_name(tmp_path, capsys):
    twice = fasta() + fasta().partition(">chr2")[0].replace("chr1", "alt")
    genes = gff(genes=GENES | {"copy": ("alt", *GENES["a"][1:]), "own": ("alt", "+", [(300, 320)])})
    dataset = genome(tmp_path, twice, genes, test=("alt",), evaluate="test")
    assert [gene.name for gene in dataset.open().val.genes] == ["copy", "own"]
    assert "has 1 test genes that are copies" in " ".join(capsys.readouterr().err.split())

    def leaks(seed):
        data = genome(tmp_path, twice, genes, validation_fraction=0.4, split_seed=seed).open()
        held = {gene.name for gene in data.val.genes} if data.val else set()
        return len(held & {"a", "copy"}) == 1

    with format_1_rules():
        assert any(map(leaks, range(6)))
    assert "keeps the split that it began with" in capsys.readouterr().err
    assert not any(map(leaks, range(6)))
    assert "Left out 1 validation genes" in capsys.readouterr().err


def test_an_encoding_is_reported_and_can_be_named(tmp_path, capsys):
    annotation = gff(attributes='gene_id "łódź{0}"').encode("cp1250")
    genome(tmp_path, annotation=annotation).open()
    assert "genes is not UTF-8" in capsys.readouterr().err
    named = genome(tmp_path, annotation=annotation, encoding="cp1250").open()
    assert named.train.genes[0].name == "łódźa"


def test_the_key_of_a_transcript_may_be_in_any_case(tmp_path):
    usual, other = (
        introns_in(tmp_path, gff(attributes=f'gene_id "g"; {key} "{{0}}";', genes=TWO))[0]
        for key in ("transcript_id", "Transcript_ID")
    )
    assert len(usual) == 2 and other == usual
