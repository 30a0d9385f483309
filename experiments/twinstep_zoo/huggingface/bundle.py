"""Keeps a tokenizer's or a processor's files in a fact, so that every export has them."""

import base64
import contextlib
import io
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path


def bundled(folder: Path) -> str:
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(each for each in folder.rglob("*") if each.is_file()):
            name = path.relative_to(folder).as_posix()
            # Without the files' times, every rank and attempt gets the same text.
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return base64.b64encode(content.getvalue()).decode()


def unpack(bundle: str, folder: Path) -> None:
    zipfile.ZipFile(io.BytesIO(base64.b64decode(bundle))).extractall(folder)


@contextlib.contextmanager
def unpacked(bundle: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        unpack(bundle, Path(folder))
        yield Path(folder)
