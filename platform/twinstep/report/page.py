"""Puts the data, the script and plotly.js into one file."""

import base64
import contextlib
import gzip
import importlib.util
import zlib
from collections.abc import Sequence
from pathlib import Path
from string import Template

from twinstep import terminal
from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.host.cache import cache_folder
from twinstep.report.content import content
from twinstep.results.records import Record, read_records
from twinstep.runs.folder import SWEEPS, RunFolder, runs_of_sweep

REPORT = "report.html"
_HERE = Path(__file__).parent
_SCRIPTS = (
    "elements", "address", "runs", "tables", "overview", "seeds", "run_view", "plots", "read_out",
    "curves", "sweep", "pictures", "main",
)  # fmt: skip
"""Lists the files of `script/` in the order in which they are joined. They share one scope."""


def write_report(records: Sequence[Record], path: Path, warnings: Sequence[str] = ()) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report is a web page, so {path} should end in .html.")
    # Without a `<`, nothing in the data can end its element. The script writes it only as text.
    data = files.json_text(content(records, warnings), separators=(",", ":"), default=str)
    data = data.replace("<", "\\u003c")
    page = Template((_HERE / "page.html").read_text("utf-8")).substitute(
        style=(_HERE / "page.css").read_text("utf-8"),
        script="\n".join((_HERE / "script" / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
        library=_packed_library(),
        data=data,
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, page)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def write_own_report(runs: Sequence[RunFolder], folder: Path) -> None:
    """Writes the report of a run or a sweep that has ended. A failure only gives a warning."""
    try:
        write_report(read_records(runs), folder / REPORT)
    except (UsageError, OSError) as error:
        terminal.warn(f"There is no report: {error}")
    else:
        terminal.say(f"Report: {terminal.pasteable(folder / REPORT)}")


def write_sweep_report_if_last(run: RunFolder, root: str) -> None:
    """Writes a sweep's report if this job ends last, since the command may have returned."""
    with contextlib.suppress(UsageError):
        if sweep := run.state().sweep:
            runs = runs_of_sweep(folder := Path(root, SWEEPS, sweep))
            if not any(each.state().active for each in runs):
                write_own_report([each for each in runs if each.state().sweep], folder)


def _packed_library() -> str:
    """Returns plotly.js, gzipped and in base64, from the plotly package, which is never imported.

    Every run holds a copy, so it is compressed to under half. The result is cached for all reports.
    """
    if not (package := importlib.util.find_spec("plotly")) or not package.origin:
        raise UsageError("plotly is not installed. Run: pip install plotly")
    source = (Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    cached = cache_folder() / f"plotly-{zlib.crc32(source):08x}.js.gz.base64"
    with contextlib.suppress(OSError):
        return cached.read_text("ascii")
    packed = base64.b64encode(gzip.compress(source, 6, mtime=0)).decode()
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(cached, packed)
    return packed
