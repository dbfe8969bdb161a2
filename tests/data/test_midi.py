"""MIDI and MusicXML files to notes, and notes to tokens and back."""

import random
import struct
from collections import defaultdict

import pytest
import symusic
from helpers import SHARED, needs_shared, shard, write_songs

from everyrank.data.sources.midi import smf, tokens
from everyrank.data.sources.midi.reader import read_notes
from everyrank.data.sources.midi.song import Note
from everyrank.utils.errors import BadFile, DataError

END = "00 ff2f00"
MIDDLE_C = f"00 903c40  60 803c00  {END}"
ONE_NOTE = [(0, 0.5, 60, 64)]


def midi(*tracks, layout=1, division=96):
    chunks = [b"MTrk" + struct.pack(">I", len(t)) + t for t in map(bytes.fromhex, tracks)]
    return b"MThd" + struct.pack(">IHHH", 6, layout, len(tracks), division) + b"".join(chunks)


def riff(data):
    body = b"RMIDINFO\1\0\0\0x\0data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


CASES = {
    "format 0": (midi(MIDDLE_C, layout=0), ONE_NOTE),
    "format 1 plays tracks together": (midi(MIDDLE_C, MIDDLE_C), ONE_NOTE * 2),
    "format 2 plays them in turn": (
        midi(MIDDLE_C, MIDDLE_C, layout=2),
        [*ONE_NOTE, (0.5, 0.5, 60, 64)],
    ),
    "RIFF": (riff(midi(MIDDLE_C)), ONE_NOTE),
    "SMPTE ignores tempo": (
        midi("00 ff5103 0f4240" + MIDDLE_C, division=0xE728),
        [(0, 0.096, 60, 64)],
    ),
    "tempo and metre change": (
        midi(f"30 ff5103 0f4240  00 ff5804 06031808 {END}", MIDDLE_C),
        [(0, 0.75, 60, 64)],
    ),
    "Shift-JIS and Latin-1 names": (midi("00 ff0304 83738341  00 ff0301 e9" + MIDDLE_C), ONE_NOTE),
    "overlap": (
        midi(f"00 903c40  30 3c50  30 3c00  30 3c00 {END}"),
        [*ONE_NOTE, (0.25, 0.5, 60, 80)],
    ),
    "never ends": (midi("00 903c40  60 ff2f00"), ONE_NOTE),
    "no length": (midi(f"00 903c40  00 803c00 {END}"), [(0, 0, 60, 64)]),
    "running status after sysex": (midi(f"00 903c40  00 f001f7  60 3c00 {END}"), ONE_NOTE),
    "drums are left out": (midi("00 992440  00 892400" + MIDDLE_C), ONE_NOTE),
    "XG drums, by bank": (midi("00 ba007f  00 ca00  00 9a2440  00 8a2400" + MIDDLE_C), ONE_NOTE),
    "GM2 drums, by bank": (midi("00 b10078  00 912440  00 812400" + MIDDLE_C), ONE_NOTE),
    "GS drums, by part": (midi("00 f00a 41104212401b15020ef7  00 9b2440" + MIDDLE_C), ONE_NOTE),
    "XG drums, by part": (midi("00 f008 43104c08020701f7  00 922440" + MIDDLE_C), ONE_NOTE),
    "bank 127 is melodic in GS": (
        midi("00 f00a 4110421240007f0041f7  00 b0007f" + MIDDLE_C),
        ONE_NOTE,
    ),
    "channel 10 can be melodic": (midi(f"00 b90079  00 993c40  60 893c00 {END}"), ONE_NOTE),
    "all notes off": (midi("00 903c40  60 b07b00  ff60 ff2f00"), ONE_NOTE),
    "all sound off, in spite of the pedal": (
        midi("00 b0407f  00 903c40  60 b07800  ff60 ff2f00"),
        ONE_NOTE,
    ),
    "a reset lifts the pedal": (
        midi("00 b0407f  00 903c40  10 3c00  50 b07900  ff60 ff2f00"),
        ONE_NOTE,
    ),
    "another track's opening reset": (midi(MIDDLE_C, f"00 b07b00 {END}"), ONE_NOTE),
    "a lost release shifts no later note": (
        midi("00 903c40  60 3c40  60 3c00  60 3c40  60 3c00  ff60 ff2f00"),
        [(start, 0.5, 60, 64) for start in (0, 0.5, 1.5)],
    ),
    "a release in another track": (midi("00 903c40  ff60 ff2f00", f"60 803c00 {END}"), ONE_NOTE),
    "the pedal holds a note": (midi(f"00 b0407f  00 903c40  10 3c00  50 b04000 {END}"), ONE_NOTE),
    "until its key is struck again": (
        midi(f"00 b0407f  00 903c40  10 3c00  50 3c40  10 3c00  50 b04000 {END}"),
        [*ONE_NOTE, (0.5, 0.5, 60, 64)],
    ),
    "or it has rung for eight seconds": (
        midi("00 b0407f  00 903c40  60 3c00  ff60 ff2f00"),
        [(0, 8.5, 60, 64)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_notes_are_read(case):
    data, expected = CASES[case]
    assert smf.read_notes(data) == [pytest.approx(note) for note in expected]


def test_the_pedal_can_be_turned_off():
    (note,) = smf.read_notes(CASES["the pedal holds a note"][0], sustain_pedal=False)
    assert note.duration == pytest.approx(1 / 12)


def test_any_cut_is_refused_and_no_damage_crashes():
    data, dice = midi(MIDDLE_C, "00 ff5103 0f4240" + MIDDLE_C), random.Random(0)
    for length in range(len(data)):
        with pytest.raises(BadFile):
            smf.read_notes(data[:length])
    outcomes = set()
    for _ in range(2000):
        damaged = bytearray(data)
        damaged[dice.randrange(len(data))] = dice.randrange(256)
        try:
            outcomes.add(len(smf.read_notes(bytes(damaged))))
        except BadFile:
            outcomes.add("refused")
    assert {2, "refused"} <= outcomes


def assert_round_trip(tokenizer, notes):
    """Starts move by 5 ms at most, velocities by 3, and lengths by half of their range's step."""
    back = tokens.decode(tokenizer, tokens.encode(tokenizer, notes))
    assert len(back) == len(notes)
    candidates = defaultdict(list)
    for note in back:
        candidates[note.pitch, round(note.start * 100)].append(note)
    for note in notes:
        length = min(note.duration, 60)
        step = next(s for top, s in ((1, 0.01), (4, 0.04), (16, 0.2), (61, 1)) if length < top)
        assert any(
            abs(found.duration - length) <= step / 2 + 0.0051
            and abs(found.velocity - note.velocity) <= 3
            for found in candidates[note.pitch, round(note.start * 100)]
        ), note


@pytest.mark.parametrize("seed", range(5))
def test_a_free_performance_survives_the_round_trip(seed):
    dice, now, notes = random.Random(seed), 0, [Note(0, 0, 21, 1), Note(0, 70, 108, 127)] * 2
    for _ in range(500):
        now += dice.choice([0, dice.random() / 50, dice.random(), dice.random() ** 20 * 200])
        notes.append(
            Note(now, dice.random() ** 6 * 40, dice.randint(21, 108), dice.randint(1, 127))
        )
    assert_round_trip(tokens.new_tokenizer(), notes)


def test_notes_off_the_keyboard_are_counted_and_silent_files_named(tmp_path):
    source = write_songs(tmp_path / "s", 3)
    (source / "low.MIDI").write_bytes(midi("00 900540  00 800500" + MIDDLE_C))
    (source / "silent.Mid").write_bytes(midi(END))
    record, _ = shard(tmp_path, kind="midi", source=source, on_bad_file="skip", split={"train": 1})
    assert record["splits"] == {"train": 4}
    assert record["info"]["counts"]["notes_outside_range"] == 1
    assert record["rejected"] == [{"file": "silent.Mid", "reason": "has no notes, drums aside"}]


def test_maestros_official_split_is_kept(tmp_path):
    write_songs(tmp_path / "s/maestro/2004", 4)
    names = ["test", "train", "validation", "train"]
    rows = "".join(f'"Chopin, F.",{split},2004/{n}.mid\n' for n, split in enumerate(names))
    (tmp_path / "s/maestro/maestro.csv").write_text(
        "canonical_composer,split,midi_filename\n" + rows
    )
    _, splits = shard(tmp_path, kind="midi", source=tmp_path / "s")
    assert {s["source"][-5]: name for name, part in splits.items() for s in part} == dict(
        zip("0123", names, strict=True)
    )


def test_a_stray_quote_in_the_split_file_is_refused(tmp_path):
    write_songs(tmp_path / "s", 2)
    (tmp_path / "s/m.csv").write_text('title,split,midi_filename\n"A,train,0.mid\nB,test,1.mid\n')
    with pytest.raises(DataError, match=r"m\.csv, line 2: a quote opens"):
        shard(tmp_path, kind="midi", source=tmp_path / "s")


def test_musicxml_gives_the_notes_of_music21s_own_export(tmp_path):
    from music21 import converter, tempo

    score = converter.parse("tinynotation: 3/4 c4 d2~ d4 r4 e4 f2.")
    score.measure(1).insert(0, tempo.MetronomeMark(number=90))
    score.measure(3).insert(0, tempo.MetronomeMark(number=60))
    written, played = (
        read_notes(score.write(k, tmp_path / f"a.{k}")) for k in ("musicxml", "midi")
    )
    assert len(written) == 4
    assert [note[:3] for note in written] == [pytest.approx(note[:3], abs=1e-3) for note in played]


@needs_shared
def test_pop909_agrees_with_symusic_and_survives_the_round_trip():
    tokenizer = tokens.new_tokenizer()
    for path in sorted((SHARED / "pop909").glob("*.mid"))[::60]:
        tracks = symusic.Score(path, ttype="second").tracks
        theirs = sorted((n.pitch, n.time) for track in tracks for n in track.notes)
        ours = sorted((note.pitch, note.start) for note in read_notes(path))
        assert ours == [pytest.approx(note, abs=2e-3) for note in theirs]
        assert_round_trip(tokenizer, read_notes(path))


@needs_shared
def test_each_conformance_file_is_a_sample_or_a_named_rejection(tmp_path):
    source = SHARED / "midi-conformance"
    record, _ = shard(tmp_path, kind="midi", source=source, on_bad_file="skip")
    assert (record["found"], len(record["rejected"])) == (36, 7)
    assert {r["reason"] for r in record["rejected"]} == {
        "has no notes, drums aside",
        "the file is empty",
    }
    scale = [60, 62, 64, 65, 67, 69, 71, 72]
    for path in (*source.glob("test-illegal-*"), source / "test-running-status-sysex.mid"):
        assert [note.pitch for note in read_notes(path)] == scale
