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
