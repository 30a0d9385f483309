"""The files that variants come in and go out in, and what is refused in them."""

import gzip
import io
import os
from pathlib import Path

import pysam
import pytest

from splice_cases import HEADER
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.config.serialization import training_settings
from twinstep_zoo.splice import SpliceTransformer
from twinstep_zoo.splice.variants import assembly, vcf
from variant_cases import GENES, LETTERS, infos, of_every_kind, record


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
