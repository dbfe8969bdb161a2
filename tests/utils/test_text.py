"""The encodings of text files."""

import gzip
import random

import pytest
from helpers import in_source_order, shard

from everyrank.utils import compression
from everyrank.utils.errors import DataError
from everyrank.utils.text import TextOpener

ROWS = "x,label\n" + "".join(f"{n},{('tea', 'café')[n == 700]}\n" for n in range(1500))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_unicode_text_comes_back_as_it_was(tmp_path, encoding):
    dice = random.Random(encoding)
    for _ in range(300):
        text = "".join(dice.choices("abc ,1\n{}$" * 3 + "éÉß±²€π猫😀\xa0ñ©", k=dice.randint(1, 60)))
        (tmp_path / "file").write_text(text, encoding=encoding)
        assert TextOpener().read(tmp_path / "file") == text


def table_of(folder, content, **settings):
    (folder / "t.csv").write_bytes(content)
    return shard(folder, kind="table", source=folder / "t.csv", **settings)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_bytes_that_are_not_utf_8_are_refused_by_line(tmp_path, suffix):
    data = b"plain\n" * 400_000 + "чай".encode("cp1251")
    (path := tmp_path / f"a.txt{suffix}").write_bytes(gzip.compress(data) if suffix else data)
    with pytest.raises(DataError, match=r"line 400001: is not UTF-8 text.*encoding:"):
        TextOpener().read(path)


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "café"), ("cp1251", "чай"), ("shift_jis", "お茶"), ("utf-16-le", "tee")],
)
def test_another_encoding_is_never_guessed_and_can_be_set(tmp_path, encoding, word):
    content = ROWS.replace("café", word).encode(encoding)
    with pytest.raises(DataError, match=r"t.csv, line \d+: is not UTF-8 text.*encoding:"):
        table_of(tmp_path, content)
    for data in (content, ROWS.replace("café", word).encode("utf-8-sig")):
        record, splits = table_of(tmp_path, data, encoding=encoding)
        assert record["info"]["classes"][in_source_order(splits)[700]["label"]] == word


def test_lines_and_their_limit_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch):
    dice, path = random.Random(0), tmp_path / "a.txt"
    for _ in range(500):
        monkeypatch.setattr(compression, "PIECE", dice.randint(1, 20))
        lines = ["é" * dice.randint(1, 7) for _ in range(4)]
        path.write_bytes(dice.choice(["\n", "\r\n", "\r"]).join(lines).encode())
        if long := [number for number, line in enumerate(lines, 1) if len(line) > 6]:
            with pytest.raises(DataError, match=f"line {long[0]}: has over 6 characters"):
                list(TextOpener().lines(path, 6))
            continue
        runs = TextOpener().lines(path, 6)
        found = [pair for first, text in runs for pair in enumerate(text.splitlines(), first)]
        assert found == list(enumerate(lines, 1))
