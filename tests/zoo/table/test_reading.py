"""Tables as people save them, and the errors for those that cannot be read."""

import csv
import io
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinstep import UsageError
from twinstep_zoo.table import Table, sheet
from twinstep_zoo.table.numbers import parsed
from twinstep_zoo.table.prediction import read_cells

HEADER = ["price", "rooms", "city", "garden", "y"]
CITIES = ["Zürich", "Düsseldorf", "Orléans", None]
ROWS = [
    [900.25 + 731 * n, None if n % 7 == 3 else n % 5, CITIES[n % 4], n % 3 == 0, "ab"[n % 2]]
    for n in range(24)
]


def saved(delimiter=",", number=str, missing="", flag=str, header=HEADER, **options):
    def cell(value):
        spell = {float: number, bool: flag, type(None): lambda _: missing}
        return spell.get(type(value), str)(value)

    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header, *([cell(value) for value in row] for row in ROWS)])
    return text.getvalue()


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def parquet():
    pq.write_table(pa.table(list(zip(*ROWS, strict=True)), HEADER), file := io.BytesIO())
    return file.getvalue()


CLEAN = saved()
FORMS = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": saved("\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "decimal commas": saved(";", lambda value: str(value).replace(".", ",")),
    "Excel's hint": "sep=;\n" + saved(";", german),
    "thousands": saved(number="{:,}".format),
    "Swiss thousands": saved(";", lambda value: f"{value:,}".replace(",", "'")),
    "currency": saved(";", lambda value: german(value).replace(".", "\xa0") + " €"),
    "empty rows and columns": CLEAN.replace("\n", ",,\n") + ",,,,,,\n\n \n",
    "empty cells past the header": CLEAN.replace("a\n", "a,,\n"),
    "title": "Homes, by y\ny\n,,,,\n" + CLEAN,
    "footer": CLEAN + "Total\n",
    "padded header": saved(header=[f" {name} " for name in HEADER]),
    "padded cells": saved(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "NA": saved(missing="NA"),
    "#N/A": saved(missing="#N/A"),
    "TRUE": saved(flag=lambda value: str(value).upper()),
    "joined files": "\ufeff" + CLEAN + "\ufeff" + ",".join(HEADER),
    "Parquet": parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_spreadsheets_save_it_is_the_clean_one(form, opened):
    clean, other = opened(CLEAN, "clean.csv"), opened(FORMS[form])
    assert [column["name"] for column in clean.facts["columns"]] == HEADER[:-1]
    assert (other.facts, other.fingerprint) == (clean.facts, clean.fingerprint)


def test_another_encoding_is_reported_and_can_be_named(opened, capsys):
    opened(FORMS["Windows-1252"])
    assert "is not UTF-8, and is read as cp125" in capsys.readouterr().err
    assert "Zürich" in opened(CLEAN.encode("mac-roman"), encoding="mac-roman").train.cells("city")
    assert not capsys.readouterr().err
    with pytest.raises(UsageError, match="line 2, is not utf-8 text"):
        opened(FORMS["Windows-1252"], encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("(1,234.50)", ".", -1234.5),
        ("12,34,567", ".", 1234567),
        ("\u22121,5E+03", ",", -1500),
        ("12.5 %", ".", 0.125),
        ("-$3", ".", -3),
        ("1,5", ".", np.nan),
        ("0,125", ".", np.nan),
        ("inf", ".", np.nan),
    ],
)
def test_formatted_numbers(text, mark, value):
    np.testing.assert_equal(parsed(pa.array([text]), mark), [value])


def test_a_doubtful_decimal_mark_follows_other_columns_or_is_asked_for(opened):
    def mean(other, **settings):
        rows = "".join(f"{1 + n % 2}.500;{n}{other};{'ab'[n % 2]}\n" for n in range(4))
        data = opened("x;z;y\n" + rows, val_fraction=0, test_fraction=0, **settings)
        return data.facts["columns"][0]["mean"]

    assert (mean(",5"), mean(".5"), mean("", decimal="comma")) == (2000, 2, 2000)
    with pytest.raises(UsageError, match=r"line 2: '1\.500'.*dataset\.decimal=comma"):
        mean("")


@given(st.lists(st.text('ab,;|"\n é', min_size=1), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_csv_writes_is_read_back(tmp_path_factory, texts, delimiter):
    path, texts = tmp_path_factory.getbasetemp() / "cells.csv", [text.strip() for text in texts]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("k", "v"), *(("x", t) for t in texts)])
    assert read_cells(path, ["v"])["v"] == texts


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    texts = ['"open', "plain", '"Hi" she said', 'a 12"']
    (path := tmp_path / "t.tsv").write_text("k\tv\n" + "".join(f"x\t{t}\n" for t in texts))
    assert read_cells(path, ["v"])["v"] == texts


def test_a_stray_word_is_named_by_its_line_past_titles_gaps_and_line_breaks(opened):
    text = 'Title\nx,y,note\n1,a,"two\nlines"\n\n2,b\n3,a,x\nabout 4,b,x\n5,a,x\n6,b,x\n'
    with pytest.raises(UsageError, match=r"t\.csv, line 8: 'about 4' in the column 'x'"):
        opened(text)
    assert opened(text, missing=("about 4",)).further["all"]().cells("x")[2:4] == ["3", ""]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CLEAN, {"target": "prize"}, r"dataset\.target: .* no column 'prize'\. Did you mean price"),
        ("Title\n" + saved(";", german), {"target": None}, "predict: price, rooms, city"),
        (CLEAN, {"ignore": ("colour",)}, r"dataset\.ignore: .* no column 'colour'"),
        (CLEAN, {"numbers": ("city",)}, "line 2: 'Zürich' in the column 'city' is not a number"),
        (CLEAN, {"texts": ("y",)}, r"dataset\.target and dataset\.texts both name"),
        (CLEAN + "1,2,Rome,Italy,True,a\n", {}, "line 26, has 6 cells under a header of 5"),
        (CLEAN + '1,2,Rome,True,"a\n1,2,Rome,True,b\n', {}, 'line 26, has a "quote"'),
        ("x,y\n1,1.5\n2,2.5\n3,oops\n", {}, r"line 4: 'oops'.*dataset\.task=classes"),
        ("x,y\n1,a\n2,a\n", {}, "is always 'a'"),
        ("x,y\n" + "".join(f"1,name {n}\n" for n in range(30)), {}, "30 different values"),
        ("x,y\n" + "1,a\n1,b\n" * 5, {}, r"no column to learn from.*x \(the same"),
        ("x,x,y\n1,2,a\n", {}, "two columns called 'x'"),
        ("x,y\n1,\n2,NA\n", {}, r"dataset\.target=y is empty in all 2 rows"),
        ("x,y\n", {}, "has no rows"),
        ("", {}, "is empty"),
        (b"PK\x03\x04", {"name": "t.xlsx"}, "is a workbook.*Save the sheet as CSV"),
        (parquet()[:-9], {"name": "t.parquet"}, "is not a whole table"),
    ],
    ids=lambda value: "",
)
def test_what_is_wrong_is_named(content, settings, message, opened):
    with pytest.raises(UsageError, match=message):
        opened(content, **settings)


@pytest.mark.parametrize("form", ["CRLF", "Parquet"])
@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_CELLS", "MOST_COLUMNS"])
def test_a_table_past_a_limit_is_refused(form, limit, opened, monkeypatch):
    monkeypatch.setattr(sheet, limit, 4)
    with pytest.raises(UsageError, match="the limit is 4,"):
        opened(FORMS[form])


def test_without_pyarrow_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"extra tables.*pip install 'pyarrow>="):
        Table().check()
