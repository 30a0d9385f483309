import io

import pytest

from twinstep.files import Column, encoding_of, read_table


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("", "utf-8"),
        ("a log with \x1b[31mcolours\x1b[0m and a ~{<:Ky2;S{#,~} sign", "utf-8"),
        ("café", "utf-8"),
        ("café", "utf-8-sig"),
        ("café", "utf-16"),
        ("no byte-order mark", "utf-16-le"),
        ("Größe;Höhe\n1;2\n", "cp1252"),
        ("Привет мир, как дела", "cp1251"),
        ("こんにちは世界、猫です", "cp932"),
        pytest.param("1,2\n" * 100_000 + "un café au lait", "utf-8", id="a late accent"),
    ],
)
def test_the_detected_encoding_gives_the_text_back(text, encoding):
    content = text.encode(encoding)
    assert content.decode(encoding_of(io.BytesIO(content))) == text


def test_a_table_that_is_not_utf8_is_reported_unless_its_encoding_is_given(tmp_path, capsys):
    (path := tmp_path / "t.csv").write_text("k,v\nx,un café au lait\n", "cp1252")
    columns = [Column("", ["v"])]
    assert list(read_table(path, columns)) == [(2, ["un café au lait"])]
    assert "read as cp1252" in capsys.readouterr().err
    assert list(read_table(path, columns, "cp1251")) == [(2, ["un cafй au lait"])]
    assert not capsys.readouterr().err
