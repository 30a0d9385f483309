import gzip
from dataclasses import replace
from pathlib import Path

import pytest

from splice_cases import HEADER, TABLE_HEADER, data_lines
from variant_cases import CNN, GENES, LETTERS, Twin


@pytest.fixture(autouse=True, scope="module")
def _scratch_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        yield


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
