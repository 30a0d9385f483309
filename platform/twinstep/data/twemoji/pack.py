"""Builds `pictures.zip` from a folder of Twemoji's 72×72 PNG files.

Run it as `python -m twinstep.data.twemoji.pack FOLDER`. It needs the package `emoji`, which has
Unicode's names.
"""

import sys
import zipfile
from pathlib import Path

from twinstep.data.twemoji import ARCHIVE, NAMES

_SKIN_TONES = range(0x1F3FB, 0x1F400)


def pack(folder: Path) -> None:
    import emoji

    names = {}
    for symbol, entry in emoji.EMOJI_DATA.items():
        points = [ord(each) for each in symbol]
        if entry["status"] != emoji.STATUS["fully_qualified"] or set(points) & set(_SKIN_TONES):
            continue
        spellings = points, [each for each in points if each != 0xFE0F]
        files = ["-".join(f"{point:x}" for point in each) + ".png" for each in spellings]
        if file := next((each for each in files if (folder / each).exists()), None):
            names[file] = entry["en"].strip(":").replace("_", " ")
    with zipfile.ZipFile(ARCHIVE, "w") as archive:
        table = "".join(f"{file}\t{name}\n" for file, name in sorted(names.items()))
        archive.writestr(zipfile.ZipInfo(NAMES), table, zipfile.ZIP_DEFLATED)
        for file in sorted(names):
            archive.writestr(zipfile.ZipInfo(file), (folder / file).read_bytes())


if __name__ == "__main__":
    pack(Path(sys.argv[1]))
