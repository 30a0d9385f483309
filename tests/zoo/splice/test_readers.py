"""Whatever is written as FASTA or GTF is read back."""

import gzip
import itertools
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinstep_zoo.splice.data.annotation import read_genes
from twinstep_zoo.splice.data.fasta import LETTERS, Bases, unpack

line_ends = st.sampled_from(["\n", "\r\n", "\r"])
COMPLEMENTS = str.maketrans("ACGT", "TGCA")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("readers") / "file"

    def call(lines, end, zipped):
        content = end.join(lines).encode()
        path.write_bytes(gzip.compress(content) if zipped else content)
        return path

    return call


@given(
    st.lists(st.text("ACGTNacgtn", min_size=1, max_size=90), min_size=1, max_size=3),
    st.integers(1, 70),
    line_ends,
    st.booleans(),
)
def test_any_fasta_gives_its_letters_on_both_strands(saved, sequences, width, end, zipped):
    records = ([f">s{n} a remark", *textwrap.wrap(s, width)] for n, s in enumerate(sequences))
    path = saved(itertools.chain(*records), end, zipped)
    found = unpack(path, codes := path.with_name("codes"))
    for record, letters in zip(found.values(), map(str.upper, sequences), strict=True):
        for reverse, expected in enumerate([letters, letters[::-1].translate(COMPLEMENTS)]):
            read = Bases(codes, record.offset, record.length, reverse).read(-1, len(letters) + 1)
            assert "".join(LETTERS[code] for code in read) == f"N{expected}N"


@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(30, 90)), min_size=1, max_size=6),
    st.sampled_from("+-"),
    st.randoms(use_true_random=False),
    line_ends,
    st.booleans(),
)
def test_exons_in_any_order_give_their_introns(saved, lengths, strand, rng, end, zipped):
    edges = list(itertools.accumulate(itertools.chain(*lengths), initial=10))[:-1]
    exons = zip(edges[::2], edges[1::2], strict=True)
    rows = [f'c\tx\texon\t{a}\t{b}\t.\t{strand}\t.\ttranscript_id "t";' for a, b in exons]
    rng.shuffle(rows)
    (gene,), _ = read_genes(saved(rows, end, zipped))
    assert (gene.start, gene.end, gene.strand) == (edges[0], edges[-1], strand)
    assert list(gene.introns) == list(zip(edges[1::2], edges[2::2], strict=False))


def gff(*rows):
    return [f"c\tx\t{kind}\t{a}\t{b}\t.\t+\t.\t{text}" for kind, a, b, text in rows]


@pytest.mark.parametrize(
    ("name", "introns", "note"),
    [
        (";Name=tx1", [((150, 200),)], "by their Name, into 1 transcripts: tx1"),
        (";Name=exon1", [(), ()], "joins 2 exon or CDS rows to others"),
        ("", [(), ()], "joins 2 exon or CDS rows to others"),
    ],
)
def test_exons_without_a_parent_are_joined_by_name_or_reported(saved, name, introns, note):
    rows = gff(*(("exon", at, at + 50, f"ID=e{at}{name}") for at in (100, 200)))
    genes, (found,) = read_genes(saved(rows, "\n", False))
    assert [gene.introns for gene in genes] == introns
    assert note in found


@pytest.mark.parametrize("spanned", [False, True])
def test_a_long_intron_is_kept_and_reported_unless_a_transcript_row_spans_it(saved, spanned):
    rows = gff(*(("exon", at, at + 50, "Parent=t1") for at in (100, 900_000)))
    rows += gff(("mRNA", 100, 900_050, "ID=t1")) * spanned
    (gene,), notes = read_genes(saved(rows, "\n", False))
    assert gene.introns == ((150, 900_000),)
    assert ["over 200,000 bases" in note and "t1" in note for note in notes] == [True] * (
        not spanned
    )
