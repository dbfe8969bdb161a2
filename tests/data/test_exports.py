"""Files as people export them give the samples of clean ones, or a message with the cause."""

import gzip
import json
import random
import zipfile
from contextlib import nullcontext
from xml.dom import minidom

import mido
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from helpers import codes_in, in_source_order, shard
from PIL import Image
from scipy.sparse import csc_array

from everyrank.data.sources.base import Item
from everyrank.data.sources.named_splits import NamedSplits, splits_of_files
from everyrank.data.sources.sample_buffer import _row
from everyrank.report import plots
from everyrank.utils.errors import DataError
from everyrank.utils.figures import new_figure

KINDS = {
    "table": {"categories": ["text"], "ignore": ["question", "answer"]},
    "text": {},
    "prompts": {},
}


def frame_of(count=12):
    rows = range(count)
    return pd.DataFrame(
        {
            "text": [f"été, n°{n}" for n in rows],
            "question": [f"{n} + 1?" for n in rows],
            "answer": [n + 1 for n in rows],
            "size": [n * 7 % 5 + 0.5 for n in rows],
            "label": [n % 2 for n in rows],
        }
    )


def as_workbook(frame, path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in (["Results of week 3"], [], list(frame), *frame.values.tolist()):
        sheet.append(row)
    book.save(path)


def as_arrow(frame, path):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table)
    (path.parent / "state.json").write_text("{}")


def with_title(frame, path):
    rows = frame.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    path.write_text(f"sep=;\nResults of week 3\n\n{rows};;;;\n", "utf-8-sig", newline="\r\n")


SAVED_AS = {
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "a.json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "columns.json": lambda frame, path: frame.to_json(path),
    "a.jsonl.xz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "data-00000-of-00001.arrow": as_arrow,
    "a.xlsx": as_workbook,
    "titled.csv": with_title,
}


def samples_of(folder, **dataset):
    samples = in_source_order(shard(folder, **dataset)[1])
    return [{key: str(value) for key, value in sample.items()} for sample in samples]


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_format_gives_each_kind_the_samples_of_a_plain_csv(tmp_path, name):
    (tmp_path / "saved").mkdir()
    SAVED_AS[name](frame_of(), tmp_path / "saved" / name)
    frame_of().to_csv(tmp_path / "plain.csv", index=False)
    for kind, settings in KINDS.items():
        plain = samples_of(tmp_path, kind=kind, source=tmp_path / "plain.csv", **settings)
        assert samples_of(tmp_path, kind=kind, source=tmp_path / "saved", **settings) == plain
        assert len(plain) == 12


@pytest.mark.parametrize("broken", [0, 1])
def test_json_lines_that_begin_like_pandas_columns_lose_only_a_broken_line(tmp_path, broken):
    lines = [json.dumps({"votes": {"1": n}, "text": f"Review {n}"}) for n in range(5)]
    lines[broken] = lines[broken][:-3]
    (source := tmp_path / "a.jsonl").write_text("\n".join(lines))
    samples = samples_of(tmp_path, kind="text", source=source, on_bad_file="skip")
    assert [s["text"] for s in samples] == [f"Review {n}" for n in range(5) if n != broken]


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.jsonl"])
def test_a_label_file_may_have_any_format(tmp_path, name):
    (source := tmp_path / "s").mkdir()
    for number in range(4):
        Image.new("L", (2, 2), number).save(source / f"{number}.png")
    frame = pd.DataFrame({"File": [f"{n}.png" for n in range(4)], "LABEL": list("abba")})
    (as_workbook if name.endswith("xlsx") else SAVED_AS["a.jsonl.xz"])(frame, source / name)
    samples = samples_of(tmp_path, kind="images", source=source, labels=name)
    assert [sample["label"] for sample in samples] == list("0110")


def test_no_file_is_passed_over_for_another_format(tmp_path):
    (source := tmp_path / "s").mkdir()
    frame = frame_of()
    frame[:4].to_csv(source / "a.csv", index=False)
    frame[:4].to_parquet(source / "a.parquet")
    frame[4:8].to_parquet(source / "b.parquet")
    SAVED_AS["a.jsonl.xz"](frame[8:], source / "c.jsonl.gz")
    assert shard(tmp_path, kind="text", source=source)[0]["found"] == 12
    (source / "d.csv").write_text("body\nother\n")
    with pytest.raises(DataError, match=r"d\.csv: has no column or field 'text'"):
        shard(tmp_path, kind="text", source=source)


def test_a_repeated_column_name_is_refused_by_every_kind(tmp_path):
    (tmp_path / "a.csv").write_text("text,question,label,text\na,b,0,c\n")
    for kind in KINDS:
        with pytest.raises(DataError, match="two columns are called 'text'"):
            shard(tmp_path, kind=kind, source=tmp_path / "a.csv")


def test_another_encoding_has_to_be_named(tmp_path):
    (tmp_path / "a.csv").write_text("text\nПривет\n", "cp1251")
    with pytest.raises(DataError, match=r"a\.csv, line 2: is not UTF-8.*encoding"):
        shard(tmp_path, kind="text", source=tmp_path / "a.csv")
    (sample,) = samples_of(tmp_path, kind="text", source=tmp_path / "a.csv", encoding="cp1251")
    assert sample["text"] == "Привет"


def test_prices_percentages_and_dates_are_numbers(tmp_path):
    rows = ['"$1,312.62",18.1%,1970-01-11,a', "($857.27),-2%,1970-02-01,b"]
    (tmp_path / "a.csv").write_text("\n".join(["price,share,day,label", *rows]))
    samples = in_source_order(shard(tmp_path, kind="table", source=tmp_path / "a.csv")[1])
    expected = [[1312.62, 0.181, 10], [-857.27, -0.02, 31]]
    np.testing.assert_allclose([sample["features"] for sample in samples], expected, rtol=1e-6)


@pytest.mark.parametrize(("word", "is_sum"), [("Total", True), ("", True), ("Total loss", False)])
def test_a_row_that_sums_up_the_others_is_no_sample(tmp_path, word, is_sum):
    rows = [[f"shop {n}", n * 7 % 11 + 1, n * n % 13 + 2] for n in range(12)]
    last = [sum(row[n] for row in rows) for n in (1, 2)] if is_sum else [3, 9]
    pd.DataFrame([*rows, [word, *last]], columns=["shop", "x", "label"]).to_csv(
        tmp_path / "a.csv", index=False
    )
    settings = {"ignore": ["shop"], "label_type": "number"}
    record, _ = shard(tmp_path, kind="table", source=tmp_path / "a.csv", **settings)
    assert sum(record["splits"].values()) == 13 - is_sum
    assert codes_in(record) == ["not_samples"] * is_sum


@pytest.mark.parametrize(
    ("name", "values", "fault"),
    [
        ("n", lambda labels, dice: dice.sample(range(1, 61), 60), "is an id"),
        ("PatientID", lambda labels, dice: dice.sample(range(10**6), 60), "is an id"),
        ("county", lambda labels, dice: [*range(561, 591), *range(2009, 2039)], "is an id"),
        ("pidnum", lambda labels, dice: dice.sample(range(10**6), 60), "is an id"),
        ("PID", lambda labels, dice: [dice.randrange(7) for _ in labels], None),
        ("bid", lambda labels, dice: sorted(dice.sample(range(1000), 60)), None),
        ("paid", lambda labels, dice: [7 - 2 * label for label in labels], "under another name"),
        ("Fiscal Year", lambda labels, dice: range(1961, 2021), None),
        ("price", lambda labels, dice: dice.sample(range(10**6), 60), None),
        ("score", lambda labels, dice: [label + dice.random() / 2 for label in labels], None),
    ],
)
def test_an_id_or_a_copy_of_the_label_is_refused_with_the_key_to_add(tmp_path, name, values, fault):
    dice = random.Random(0)
    labels = [dice.randrange(2) for _ in range(60)]
    columns = {"x": [dice.random() for _ in labels], name: values(labels, dice), "label": labels}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    table = {"kind": "table", "source": tmp_path / "a.csv"}
    if fault:
        with pytest.raises(DataError, match=rf"(?i){fault}.*ignore: \[{name}\]"):
            shard(tmp_path, **table)
    assert shard(tmp_path, **table, ignore=[name] * bool(fault))[0]["findings"] == []


@pytest.mark.parametrize(
    ("classes", "flags", "blank", "is_copy"),
    [(3, "01", 0, True), (4, "01", 0, False), (2, "1", None, True)],
)
def test_flags_that_give_away_every_class_are_refused(tmp_path, classes, flags, blank, is_copy):
    rows = pd.DataFrame({"x": np.random.RandomState(0).rand(60), "label": np.arange(60) % classes})
    for flag in flags:
        rows[f"is{flag}"] = [1 if label == int(flag) else blank for label in rows["label"]]
    rows.to_csv(tmp_path / "a.csv", index=False)
    table = {"kind": "table", "source": tmp_path / "a.csv", "missing": "zero"}
    with pytest.raises(DataError, match=r"ignore: \[.*is1\]") if is_copy else nullcontext():
        shard(tmp_path, **table)


@pytest.mark.parametrize("corner", [{}, {"startrow": 2, "startcol": 1}])
def test_a_cell_that_is_merged_over_rows_is_in_each(tmp_path, corner):
    rows = pd.DataFrame({"dose": [5, 5, 5, 7, 9, 9], "x": [1, 2, 3, 1, 1, 2], "label": [0, 1] * 3})
    rows.set_index(["dose", "x"]).to_excel(tmp_path / "a.xlsx", **corner)
    samples = in_source_order(shard(tmp_path, kind="table", source=tmp_path / "a.xlsx")[1])
    assert [s["features"].tolist() for s in samples] == rows[["dose", "x"]].values.tolist()


def test_dots_that_may_mark_thousands_between_tabs_need_the_decimal_setting(tmp_path):
    (tmp_path / "a.tsv").write_text("rent\tlabel\n2.661\t0\n921\t1\n1.050\t1\n")
    table = {"kind": "table", "source": tmp_path / "a.tsv"}
    with pytest.raises(DataError, match=r"2\.661 can be read in two ways"):
        shard(tmp_path, **table)
    samples = in_source_order(shard(tmp_path, **table, decimal=",")[1])
    assert [sample["features"].item() for sample in samples] == [2661, 921, 1050]


@pytest.mark.parametrize("form", ["with a repeated row", "split afterwards"])
def test_a_row_counter_is_refused_in_any_form(tmp_path, form):
    (source := tmp_path / "s").mkdir()
    rows = pd.DataFrame({"x": np.random.RandomState(0).rand(200), "n": range(200)})
    rows = rows.assign(label=rows["n"] // 100).sample(frac=1, random_state=0)
    files = {"train": rows[:120], "test": rows[120:]}
    for name, own in (files if "split" in form else {"a": pd.concat([rows, rows[:1]])}).items():
        own.to_csv(source / f"{name}.csv", index=False)
    with pytest.raises(DataError, match="'n' is an id"):
        shard(tmp_path, kind="table", source=source)


def test_a_rounded_label_is_a_copy_and_a_close_measurement_is_not(tmp_path):
    label, noise = np.random.RandomState(0).normal(50, 10, (2, 100))
    columns = {"rounded": label.round(1), "near": (label + noise / 200).round(2), "label": label}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(DataError, match=r"another name.*ignore: \[rounded\]"):
        shard(tmp_path, kind="table", source=tmp_path / "a.csv", label_type="number")


def test_whole_dollars_need_no_decimal_setting(tmp_path):
    (tmp_path / "a.csv").write_text('price,label\n"$780,000",a\n"$95,500",b\n')
    samples = in_source_order(shard(tmp_path, kind="table", source=tmp_path / "a.csv")[1])
    assert [sample["features"][0] for sample in samples] == [780_000, 95_500]


@pytest.mark.parametrize("title", ["", "Text, first batch\n\n", "Text, first batch, 2024\n"])
def test_markdown_is_no_comment_and_a_title_no_header(tmp_path, title):
    texts = ["# One\n\nwords", "# Two", "more", "words"]
    rows = "".join(f'"{text}",{"web" * text.isalpha()}\n' for text in texts)
    (tmp_path / "a.csv").write_text(f"{title}text,source\n# a comment\n{rows}")
    samples = in_source_order(shard(tmp_path, kind="text", source=tmp_path / "a.csv")[1])
    assert [sample["text"] for sample in samples] == texts


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        (["survey", "blood_test_results"], None),
        (["data", "test_v2"], "test"),
        (["reviews", "test_reviews"], "test"),
        (["data", "final_test"], "test"),
        (["data", "test_set"], "test"),
        (["train", "dev_matched"], "validation"),
    ],
)
def test_a_stray_word_in_a_files_name_is_no_split(names, held_out):
    assert splits_of_files([f"{name}.csv" for name in names])[f"{names[1]}.csv"] == held_out


def test_valid_beside_invalid_is_a_class():
    assert NamedSplits(["valid/a.png", "invalid/b.png"]).of("valid/a.png") is None


@pytest.mark.parametrize("end", [",\n", "\r\r\n"])
@pytest.mark.parametrize("kinds", [["text", "link", "link"], ["link", "text", "text"]])
def test_a_cell_that_is_a_columns_name_makes_no_header(tmp_path, end, kinds):
    rows = "".join(f"{kind},words {n}{end}" for n, kind in enumerate(kinds))
    (tmp_path / "a.csv").write_text(f"type,text{end.lstrip(',')}{rows}", newline="")
    samples = in_source_order(shard(tmp_path, kind="text", source=tmp_path / "a.csv")[1])
    assert [sample["text"] for sample in samples] == [f"words {n}" for n in range(3)]


def test_the_name_of_one_document_among_many_is_no_split(tmp_path):
    (source := tmp_path / "s").mkdir()
    for name in [*range(20), "development"]:
        (source / f"{name}.md").write_text(f"{name} begins\n\n{name} ends")
    record, _ = shard(tmp_path, kind="text", source=source, sample_per="paragraph")
    assert list(record["splits"]) == ["train", "test"]
    (source / "0.md").rename(source / "train.md")
    record, _ = shard(tmp_path / "paired", kind="text", source=source, sample_per="paragraph")
    assert record["splits"] == {"train": 40, "validation": 2}


def test_two_files_of_one_name_have_to_be_copies(tmp_path):
    (source := tmp_path / "s").mkdir()
    frame_of().to_csv(source / "a.csv", index=False)
    frame_of(5).to_json(source / "a.jsonl", orient="records", lines=True)
    with pytest.raises(DataError, match=r"a\.jsonl and a\.csv have one name, but not equally many"):
        shard(tmp_path, kind="text", source=source)


def test_blank_documents_are_counted_and_half_an_emoji_is_replaced(tmp_path):
    texts = ["a", " ", "", None, "cut \ud83d"]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    record, splits = shard(tmp_path, kind="text", source=tmp_path / "a.jsonl", split={"test": 0})
    assert [sample["text"] for sample in splits["train"]] == ["a", "cut \ufffd"]
    assert len(record["rejected"]) == 3
    assert set(codes_in(record)) == {"broken_characters", "not_samples"}


@pytest.mark.parametrize("files", [1, 12])
def test_the_paragraphs_of_a_document_stay_together(tmp_path, files):
    (source := tmp_path / "s").mkdir()
    for file in range(files):
        (source / f"{file}.txt").write_text("\n\n".join(f"{file} {n}" for n in range(100)))
    _, splits = shard(tmp_path, kind="text", source=source, sample_per="paragraph")
    tested = {tuple(map(int, sample["text"].split())) for sample in splits["test"]}
    run = 100 if files > 1 else 5
    assert tested == {(file, n // run * run + k) for file, n in tested for k in range(run)}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv.gz", b"text,n\na,1\n" + b"1," * 1_100_000, "line 3: has over 1,000,000 cells"),
        ("a.jsonl.gz", b'{"text": "a"}\n{"text": "%b"}' % (b"a" * 2**22), "line 2: has over 3,145"),
        ("a.jsonl.gz", b'{"text": "a", "n": %b}' % (b"[" * 600 + b"]" * 600), "line 1: is nested"),
    ],
    ids=["cells", "line", "nesting"],
)
def test_past_a_limit_a_file_is_refused_by_line(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(gzip.compress(content))
    limits = {"line_mb": 3, "expansion": 10**6}
    with pytest.raises(DataError, match=cause):
        shard(tmp_path, kind="text", source=tmp_path / name, keep=["n"], limits=limits)


def test_any_text_can_be_an_identity():
    rows = {
        _row(0, Item({"a": 1}, identity=name), 0) for name in ("patient7", "0" * 20, "0" * 19 + "1")
    }
    assert len(rows) == 3


def test_a_figure_with_a_control_character_opens(tmp_path):
    figure = new_figure(1, 1)
    figure.subplots().set_title("a\x01b")
    with pytest.warns(UserWarning, match="Glyph"):
        plots.embed(figure, tmp_path, "f")
    assert minidom.parse(str(tmp_path / "f.svg")).documentElement.tagName == "svg"


def write_midi(path, notes, signatures=()):
    """A note is its start in eighths, its channel and its pitch, and lasts an eighth."""
    events = [(at, mido.MetaMessage("time_signature", **metre)) for at, metre in signatures]
    for start, channel, pitch in notes:
        for at, kind in ((start, "note_on"), (start + 1, "note_off")):
            events.append((at, mido.Message(kind, channel=channel, note=pitch)))
    events.sort(key=lambda event: event[0])
    gaps = np.diff([0, *(at for at, _ in events)]).tolist()
    track = mido.MidiTrack(m.copy(time=240 * gap) for (_, m), gap in zip(events, gaps, strict=True))
    mido.MidiFile(type=0, tracks=[track]).save(path)


def test_channels_are_parts_and_the_beat_follows_a_pickup_bar(tmp_path):
    notes = [(0, 0, 72), *((n, c, 72 - 24 * c) for n in range(1, 13, 2) for c in (0, 1))]
    metres = [(0, {"numerator": 1, "denominator": 8}), (1, {"numerator": 3, "denominator": 4})]
    write_midi(tmp_path / "a.mid", notes, metres)
    (sample,) = shard(tmp_path, kind="midi", source=tmp_path / "a.mid", melody=1)[1]["train"]
    assert sample["melody"][:, 0].tolist() == [2, *range(4, 28, 4)]
    assert sample["accompaniment"][:, [0, 2]].tolist() == [[n, 48] for n in range(4, 28, 4)]


def notes_in(tmp_path, name, **settings):
    (sample,) = shard(tmp_path, kind="piano_roll", source=tmp_path / name, **settings)[1]["train"]
    return [sample[part][:, :3].tolist() for part in ("melody", "accompaniment")]


@pytest.mark.parametrize("pitches", [88, 128])
def test_time_and_pitch_are_told_apart_or_refused(tmp_path, pitches):
    roll, lowest = np.zeros((128, pitches), np.uint8), 21 * (pitches == 88)
    roll[:8, 72 - lowest] = roll[:4, 48 - lowest] = 1
    for either in (roll, roll.T):
        np.save(tmp_path / "a.npy", either)
        assert notes_in(tmp_path, "a.npy") == [[[0, 8, 72]], [[0, 4, 48]]]
    roll[1:] = 0
    np.save(tmp_path / "a.npy", roll)
    with pytest.raises(DataError, match="either axis could be the pitch; add pitch_axis"):
        notes_in(tmp_path, "a.npy")
    assert notes_in(tmp_path, "a.npy", pitch_axis=1) == [[[0, 1, 72]], [[0, 1, 48]]]


def test_a_file_of_pypianoroll_has_its_tracks_and_its_resolution(tmp_path):
    arrays, info = {"tempo": np.full((96, 1), 100.0)}, {"resolution": 24}
    for number, (name, pitch) in enumerate((("Piano", 80), ("Melody", 60), ("Drums", 40))):
        roll = np.zeros((96, 128), np.uint8)
        roll[24:72, pitch] = 90
        for part in ("data", "indices", "indptr", "shape"):
            arrays[f"pianoroll_{number}_csc_{part}"] = getattr(csc_array(roll), part)
        info[number] = {"name": name, "is_drum": name == "Drums"}
    np.savez(tmp_path / "a.npz", **arrays)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("info.json", json.dumps(info))
    assert notes_in(tmp_path, "a.npz") == [[[4, 8, 60]], [[4, 8, 80]]]


@pytest.mark.parametrize(
    ("steps", "pattern", "bpm", "cause"),
    [(5000, [0, 1], 120, "200,000 notes"), (400_000, [0], 120, "too long"), (6000, [0], 1, "24 h")],
)
def test_a_piece_past_the_limits_is_refused(tmp_path, steps, pattern, bpm, cause):
    np.savez_compressed(tmp_path / "a.npz", np.tile(np.uint8(pattern), (88, steps // len(pattern))))
    with pytest.raises(DataError, match=rf"a\.npz: .*{cause}"):
        notes_in(tmp_path, "a.npz", bpm=bpm)


def test_deep_images_are_scaled_by_the_range_of_the_training_split(tmp_path):
    for split, top in (("train", 1000), ("test", 4000)):
        (folder := tmp_path / "s" / split / "a").mkdir(parents=True)
        Image.fromarray(np.uint16([[0, top // 2, top]])).save(folder / "0.png")
    record, _ = shard(tmp_path, kind="images", source=tmp_path / "s")
    assert record["pixel_range"] == [0, 1000]


def test_nor_does_an_image_that_falls_into_the_test_split_by_chance_widen_that_range(tmp_path):
    (folder := tmp_path / "s" / "a").mkdir(parents=True)
    for top in range(1000, 2000, 100):
        Image.fromarray(np.uint16([[0, 500, top // 2, top]])).save(folder / f"{top}.png")
    tops = set()
    for seed in range(6):
        split = {"train": 0.5, "test": 0.5, "seed": seed}
        record, splits = shard(tmp_path, kind="images", source=tmp_path / "s", split=split)
        tops.add(top := max(int(sample["source"][2:-4]) for sample in splits["train"]))
        assert record["pixel_range"] == [0, top]
        assert {sample["image"][0, 1, 0] for sample in splits["train"]} == {500 * 256 // (top + 1)}
    assert len(tops) > 1


def test_two_currencies_in_a_column_are_refused_and_a_recurring_id_is_amber(tmp_path):
    (path := tmp_path / "a.csv").write_text("price,label\n$1,a\n€2,b\n")
    with pytest.raises(DataError, match=r"has amounts in \$ and in €"):
        shard(tmp_path, kind="table", source=path)
    path.write_text("shop_id,x,label\n" + "".join(f"{n % 5},{n}.5,{n % 2}\n" for n in range(40)))
    assert codes_in(shard(tmp_path, kind="table", source=path)[0]) == ["repeated_id"]


def test_of_two_sheets_that_fit_one_has_to_be_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        for name, count in (("old", 3), ("new", 5)):
            frame_of(count).to_excel(book, sheet_name=name, index=False)
    with pytest.raises(DataError, match="the sheets 'old', 'new' each hold such data"):
        shard(tmp_path, kind="text", source=path)
    assert shard(tmp_path, kind="text", source=path, sheet="New")[0]["found"] == 5


def test_a_chat_whose_only_answer_has_an_unknown_role_is_refused(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "tutor", "content": "Hello"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat}))
    with pytest.raises(DataError, match="has no answer to learn, since the roles 'tutor'"):
        shard(tmp_path, kind="text", source=tmp_path / "a.jsonl")


def test_a_midi_file_of_too_many_events_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("everyrank.data.sources.midi.smf._MOST_EVENTS", 10)
    write_midi(tmp_path / "a.mid", [(start, 0, 60) for start in range(6)])
    with pytest.raises(DataError, match=r"a\.mid: has more than 10 events"):
        shard(tmp_path, kind="midi", source=tmp_path / "a.mid")
