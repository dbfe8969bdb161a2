"""The encodings of text files."""

import random

import pytest
from helpers import in_source_order, shard

from everyrank.utils.errors import DataError
from everyrank.utils.text import TextOpener

ROWS = "x,label\n" + "".join(f"{n},{('tea', 'café')[n == 700]}\n" for n in range(1500))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_any_unicode_text_comes_back_as_it_was(tmp_path, encoding):
    dice = random.Random(encoding)
    for _ in range(300):
        text = "".join(dice.choices("abc ,1\n{}$" * 3 + "éÉß±²€π猫😀\xa0ñ©", k=dice.randint(1, 60)))
        (tmp_path / "file").write_text(text, encoding=encoding)
        assert TextOpener().read(tmp_path / "file") == text


def table_of(folder, content, **settings):
    (folder / "t.csv").write_bytes(content)
    return shard(folder, kind="table", source=folder / "t.csv", **settings)


def test_one_stray_byte_in_utf_8_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"t.csv is not UTF-8 text throughout.*encoding:"):
        table_of(tmp_path, ROWS.encode() + b"1,th\xe9\n")


def test_another_encoding_is_printed_and_recorded_and_can_be_set(tmp_path, capsys):
    record, _ = table_of(tmp_path, ROWS.encode("cp1252"))
    assert record["info"]["classes"] == ["café", "tea"]
    assert list(record["encodings"].values()) == ["cp1252"]
    assert "t.csv: read as cp1252" in capsys.readouterr().out
    for encoding, word in (("cp1251", "чай"), ("shift_jis", "お茶"), ("utf-16-le", "thé")):
        content = ROWS.replace("café", word).encode(encoding)
        record, splits = table_of(tmp_path, content, encoding=encoding)
        assert record["info"]["classes"][in_source_order(splits)[700]["label"]] == word
