"""Recognises the URLs of the object stores that can hold checkpoints."""

import posixpath
import re
from typing import Annotated

from twinstep.contracts.settings import Mark

LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}
"""Gives, for each scheme, fsspec's library for it and the extra that installs that."""
FORMS = " or ".join(f"{scheme}://BUCKET[/FOLDER]" for scheme in LIBRARIES)
MAY_BE_IN_BUCKET = "a folder that may also be in a bucket"
FolderOrBucket = Annotated[str, Mark.FOLDER, MAY_BE_IN_BUCKET]
"""Annotates a file-system path, which is made absolute, or the URL of a folder in a bucket."""


def in_bucket(location: str) -> bool:
    return re.fullmatch(rf"({'|'.join(LIBRARIES)})://[\w.-]+(/.*)?", location) is not None


def normalised(url: str) -> str:
    """Reads `//`, `.` and `..` as in a path. Servers differ over them, and some lose the files."""
    scheme, _, rest = url.partition("://")
    bucket, _, folder = rest.partition("/")
    return f"{scheme}://{bucket}{posixpath.normpath('/' + folder.lstrip('/'))}".rstrip("/")
