"""Copies a VCF, and adds the field `SpliceAI` to the records that can be scored."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from twinstep import UsageError, terminal
from twinstep.caching import Meter
from twinstep_zoo.splice.data.text import STREAM
from twinstep_zoo.splice.outputs import named, writing
from twinstep_zoo.splice.variants.assembly import Assembly, open_assembly
from twinstep_zoo.splice.variants.batching import Engine
from twinstep_zoo.splice.variants.edits import Edit
from twinstep_zoo.splice.variants.screening import Screen, is_bases
from twinstep_zoo.splice.variants.settings import VariantSettings
from twinstep_zoo.splice.variants.transcripts import Transcript
from twinstep_zoo.splice.variants.vcf import Variant, open_vcf, with_declaration, with_info

FIELD = "SpliceAI"
_ENDINGS = (".vcf", ".vcf.gz", ".vcf.bgz")
_DECLARATION = (
    '##INFO=<ID=SpliceAI,Number=.,Type=String,Description="Changes in splicing, by Twinstep with '
    "distance {distance} and mask {mask:d}. DS is the score and DP the offset of acceptor gain "
    "(AG), acceptor loss (AL), donor gain (DG) and donor loss (DL). "
    'Format: ALLELE|SYMBOL|DS_AG|DS_AL|DS_DG|DS_DL|DP_AG|DP_AL|DP_DG|DP_DL">'
)
_UNSCORED = "|".join("." * 8)


def is_for_variants(inputs: Sequence[str], output: Path, settings: VariantSettings) -> bool:
    """Tells the job by the files' names, or if the output is a pipe by the settings."""
    if any(name.lower().endswith((*_ENDINGS, ".bcf")) for name in (*inputs, output.name)):
        return True
    return output == STREAM and bool(settings.genome or settings.annotation)


@dataclass(frozen=True)
class Annotator:
    engine: Engine
    settings: VariantSettings
    context: int
    writes: bool
    """Says whether this rank writes and warns. Every rank reads, to take part in every call."""

    def run(self, inputs: Sequence[str], output: Path) -> None:
        source, genome, annotation = self._checked(inputs, output)
        with open_assembly(genome, annotation) as assembly:
            for warning in assembly.warnings if self.writes else ():
                terminal.warn(warning)
            # A file is screened first, so that its last line is not refused after hours of scoring.
            total = None if source == STREAM else self._survey(source, assembly)
            with (
                self._screen(source, assembly, is_first=total is None) as screen,
                self._opened(output) as file,
            ):
                counts = self._copy(screen, file, total)
        if self.writes:
            self._report(screen, counts, output)

    def _checked(self, inputs: Sequence[str], output: Path) -> tuple[Path, Path, Path]:
        """Returns the paths of the VCF, the genome and the annotation."""
        settings = self.settings
        if len(inputs) != 1:
            raise UsageError(f"Variants are scored one VCF at a time, but {len(inputs)} are named.")
        if output != STREAM and not output.name.lower().endswith(_ENDINGS):
            raise UsageError(f"-o {output} should end in .vcf or .vcf.gz, or be -.")
        if not (settings.genome and settings.annotation):
            raise UsageError(
                "Scoring variants needs model.genome=FASTA and model.annotation=FILE, which is "
                "SpliceAI's table, GTF or GFF3."
            )
        paths = Path(inputs[0]), Path(settings.genome), Path(settings.annotation)
        if paths[0] != STREAM and not paths[0].is_file():
            raise UsageError(f"{paths[0]} is not a file. To read a pipe, name - as the input.")
        if not paths[1].is_file():
            raise UsageError(f"model.genome={paths[1]} is not a file.")
        if not paths[2].is_file():
            raise UsageError(
                f"model.annotation={paths[2]} is not a file. SpliceAI's grch37.txt and grch38.txt "
                "are in spliceai/annotations of the Python package `spliceai`."
            )
        taken = [each.resolve() for each in paths if each != STREAM]
        for target in (output, Path(settings.skipped or STREAM)):
            if target != STREAM and target.resolve() in taken:
                raise UsageError(f"{target} is named twice, and would be overwritten.")
            taken.append(target.resolve())
        return paths

    def _opened(self, output: Path | None) -> contextlib.AbstractContextManager[TextIO | None]:
        return writing(output) if output and self.writes else contextlib.nullcontext()

    @contextlib.contextmanager
    def _screen(self, source: Path, assembly: Assembly, is_first: bool) -> Iterator[Screen]:
        """Opens the VCF. Only the first pass over it names and lists its faults."""
        skipped = Path(self.settings.skipped) if is_first and self.settings.skipped else None
        limits = self.context, self.engine.longest_allele
        with open_vcf(source) as vcf, self._opened(skipped) as table:
            if table:
                table.write("line\tCHROM\tPOS\treason\n")
            screen = Screen(vcf, assembly, self.settings, *limits, is_first and self.writes, table)
            screen.check_header()
            yield screen

    def _survey(self, source: Path, assembly: Assembly) -> int:
        """Names a file's faults without scoring it, and returns how many records it has."""
        with self._screen(source, assembly, is_first=True) as screen:
            for chunk in screen.vcf.chunks():
                screen.genes(chunk)
        screen.finish()  # The table is whole by now, and explains a refusal.
        return screen.records

    def _copy(self, screen: Screen, file: TextIO | None, total: int | None) -> Counter[str]:
        """Writes the scored records. A pipe has no `total`, and is judged by what has come."""
        counts: Counter[str] = Counter()
        declaration = _DECLARATION.format(distance=self.settings.distance, mask=self.settings.mask)
        _write(file, with_declaration(screen.vcf.header, FIELD, declaration))
        with Meter("Scoring variants", "records") as meter:
            meter.total = total or 0
            for chunk in screen.vcf.chunks():
                genes = screen.genes(chunk)
                if total is None:
                    screen.check_build()
                values = self._values(chunk, genes, screen.assembly, meter)
                changed = [
                    with_info(v.line, FIELD, new) for v, new in zip(chunk, values, strict=True)
                ]
                _write(file, [line for line, _ in changed])
                counts.update(
                    scored=sum(map(bool, values)), replaced=sum(had for _, had in changed)
                )
            screen.finish()
        return counts

    def _values(
        self, chunk: list[Variant], genes: list[list[Transcript]], assembly: Assembly, meter: Meter
    ) -> list[str]:
        """Returns each record's value for the field, which is empty if it has no entry."""
        entries = [list(self._entries(*each, assembly)) for each in zip(chunk, genes, strict=True)]
        edits = [edit for each in entries for _, edit in each if edit]
        scores: dict[Edit | None, str] = {None: _UNSCORED}
        before = meter.done
        for number, (edit, reference, alternative) in enumerate(self.engine.predict(edits)):
            scores[edit] = edit.scores(reference, alternative, bool(self.settings.mask))
            _show(meter, before + len(chunk) * number // len(edits))
        _show(meter, before + len(chunk))
        return [",".join(f"{label}|{scores[edit]}" for label, edit in each) for each in entries]

    def _entries(
        self, variant: Variant, genes: list[Transcript], assembly: Assembly
    ) -> Iterator[tuple[str, Edit | None]]:
        """Yields `ALLELE|SYMBOL` with its edit, or with None if both alleles have several bases."""
        for alt in filter(is_bases, variant.alts):
            for gene in genes:
                if len(variant.ref) > 1 and len(alt) > 1:
                    yield f"{alt}|{gene.name}", None
                elif len(alt) <= self.engine.longest_allele:
                    bases = gene.bases(assembly.file, assembly.records[gene.sequence])
                    edit = Edit.of(gene, bases, variant.position, variant.ref, alt)
                    yield f"{alt}|{gene.name}", edit

    def _report(self, screen: Screen, counts: Counter[str], output: Path) -> None:
        if counts["replaced"]:
            terminal.warn(
                f"Records whose earlier {FIELD} field was replaced, or removed if they have no "
                f"score now: {counts['replaced']:,}."
            )
        if screen.records and not counts["scored"]:
            terminal.warn(
                f"No record was scored. It takes an allele in a gene of {self.settings.annotation}."
            )
        terminal.say(f"Scored {counts['scored']:,} of {screen.records:,} records: {named(output)}")


def _write(file: TextIO | None, lines: list[str]) -> None:
    if file:
        file.write("".join(f"{line}\n" for line in lines))
        file.flush()


def _show(meter: Meter, records: int) -> None:
    meter.done, step = records, records - meter.done
    meter.tick(step)
