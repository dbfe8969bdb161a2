"""`melody` for `kind: midi`, and `kind: piano_roll`."""

import numpy as np
import pytest
import symusic
from helpers import SHARED, in_source_order, messages_in, needs_shared, shard
from music_lab import random_roll, roll_of, save, save_measures, track_of

from everyrank.data.sources.midi import parts, smf
from everyrank.data.sources.midi.reader import read_song
from everyrank.data.sources.midi.writer import to_midi
from everyrank.tasks.piano.accompaniment import tokens
from everyrank.utils.errors import DataError

LEAD, BASS = [(0, 1, 72), (1.5, 2, 74)], [(0, 2, 48), (2, 2, 43)]
LEAD_STEPS, BASS_STEPS = [[0, 4, 72, 1], [6, 8, 74, 1]], [[0, 8, 48, 1], [8, 8, 43, 1]]


def samples_of(folder, kind, **dataset):
    return in_source_order(shard(folder, kind=kind, source=folder / "s", **dataset)[1])


@pytest.mark.parametrize("melody", ["lead", "LEAD", ["Vocal", "lead"], 2, "highest"])
def test_the_melody_is_chosen_by_name_number_or_height(tmp_path, melody):
    tracks = track_of("Tempo", []), track_of("Bass", BASS), track_of("Lead ", LEAD)
    save(tmp_path / "s/a.mid", *tracks)
    (sample,) = samples_of(tmp_path, "midi", melody=melody)
    assert (sample["melody"].tolist(), sample["accompaniment"].tolist()) == (LEAD_STEPS, BASS_STEPS)
    assert sample["beat_times"].tolist() == [0, 0.5, 1, 1.5, 2]
    assert sample["tokens"].tolist() == samples_of(tmp_path, "midi")[0]["tokens"].tolist()


@pytest.mark.parametrize(
    ("melody", "others", "message"),
    [
        ("MELODY", BASS, r"a\.mid: has no melody track 'MELODY'; .* 1 \(Lead\), 2 \(no name\)"),
        (3, BASS, "has no melody track 3"),
        ("lead", [], "no accompaniment; for one part, melody: highest"),
        (2, [(0, 1, 10)], "no melody notes in the piano's range"),
    ],
)
def test_a_file_without_both_parts_is_a_bad_file(tmp_path, melody, others, message):
    save(tmp_path / "s/a.mid", track_of("Lead", LEAD), track_of("", others))
    with pytest.raises(DataError, match=message):
        samples_of(tmp_path, "midi", melody=melody)


@pytest.mark.parametrize("delay", [0.08, 0.375, 0.66, 0.9])
def test_the_beat_is_found_in_a_file_that_is_off_its_own_grid(tmp_path, delay):
    lead, bass = ([(start + delay, *rest) for start, *rest in part] for part in (LEAD, BASS))
    save(tmp_path / "s/a.mid", track_of("Lead", lead), track_of("Bass", bass))
    (sample,) = samples_of(tmp_path, "midi", melody=1)
    assert (sample["melody"] - (4, 0, 0, 0)).tolist() == LEAD_STEPS
    assert sample["beat_times"][1] == pytest.approx(delay / 2, abs=0.005)


def test_a_swung_melody_keeps_the_files_beat(tmp_path):
    swung = [(beat + late, 1 / 3, 60) for beat in range(8) for late in (0, 2 / 3)]
    song = read_song(save(tmp_path / "a.mid", track_of("Lead", swung[1:])))
    assert parts.Grid.fitted(song, song.notes).first_beat == 0


def test_a_score_has_its_parts_as_tracks(tmp_path):
    from music21 import converter, stream

    staves = [converter.parse(f"tinynotation: 3/4 {notes}") for notes in ("c'4 d'2", "C2.")]
    staves[0].partName, staves[1].partName = "Soprano", "Bass"
    (tmp_path / "s").mkdir()
    path = stream.Score(staves).write("musicxml", tmp_path / "s/a.musicxml")
    (sample,) = samples_of(tmp_path, "midi", melody="soprano")
    assert sample["melody"].tolist() == [[0, 4, 72, 1], [4, 8, 74, 1]]
    (metre,) = symusic.Score.from_midi(to_midi(read_song(path))).time_signatures
    assert (metre.numerator, metre.denominator) == (3, 4)


@needs_shared
def test_pop909_is_written_back_as_symusic_reads_it():
    for path in sorted((SHARED / "pop909").glob("*.mid"))[::100]:
        given = symusic.Score(path)
        written = symusic.Score.from_midi(to_midi(smf.read_song(path.read_bytes(), False)))
        assert written.tracks[0].notes == given.tracks[0].notes
        assert [track.name for track in written.tracks] == ["MELODY", "BRIDGE", "PIANO"]
        assert written.tracks[2].controls == given.tracks[2].controls
        assert {t.time: t.mspq for t in written.tempos} == {t.time: t.mspq for t in given.tempos}


def roll_after_tokens(sample, lookahead, steps):
    """The melody is read from the tokens' names alone."""
    beats = len(sample["beat_times"]) - 1
    ids = tokens.encode(sample["melody"], sample["accompaniment"], beats, lookahead)
    melody, beat = [], -(lookahead == 0)
    for kind, *values in (tokens.VOCABULARY[token].split("_") for token in ids):
        if kind in ("Onset", "Held"):
            (start, stop), is_onset = map(int, values), kind == "Onset"
        elif kind == "Melody":
            melody.append((4 * beat + start, stop - start, int(values[0]), is_onset))
        beat += kind == "Play"
    both = melody, tokens.decode_accompaniment(ids)
    return np.concatenate([roll_of(part, steps) for part in both])


def test_a_roll_keeps_every_cell_through_the_tokens(tmp_path):
    rolls = [random_roll(seed, steps=190 + seed) for seed in range(8)]
    for number, roll in enumerate(rolls):
        save_measures(tmp_path / f"s/{number}.npz", roll, steps=12 + number, bpm=np.float32(75))
    for number, sample in enumerate(samples_of(tmp_path, "piano_roll")):
        again = roll_after_tokens(sample, number % 4, rolls[number].shape[2])
        np.testing.assert_array_equal(again, rolls[number])
        assert sample["beat_times"][1] == 0.8


@needs_shared
def test_rolls_made_from_pop909_keep_every_cell(tmp_path):
    rolls = []
    for path in sorted((SHARED / "pop909").glob("*.mid"))[::300]:
        score = symusic.Score(path).resample(4, min_dur=1)
        planes = score.pianoroll(["frame", "onset"], (21, 109)) > 0
        rolls.append(np.concatenate([planes[:, 0], planes[:, 1:].any(axis=1)]))
        save_measures(tmp_path / f"s/{path.stem}.npz", rolls[-1])
    for sample, roll in zip(samples_of(tmp_path, "piano_roll"), rolls, strict=True):
        np.testing.assert_array_equal(roll_after_tokens(sample, 1, roll.shape[2]), roll)


def test_plain_arrays_give_the_same_parts_in_any_form(tmp_path):
    roll = roll_of(LEAD_STEPS + BASS_STEPS, 16)[0]
    wide = np.pad(roll, ((21, 19), (0, 0))) * 100.0
    wide[5, 3] = 1
    (tmp_path / "s").mkdir()
    for number, form in enumerate((roll.astype(bool), wide, wide.T)):
        np.save(tmp_path / f"s/roll_{number}.npy", form)
    np.savez(tmp_path / "s/zipped.npz", roll)
    record, splits = shard(tmp_path, kind="piano_roll", source=tmp_path / "s")
    assert (record["found"], record["info"]["counts"]["notes_outside_range"]) == (4, 2)
    for sample in in_source_order(splits):
        assert sample["melody"].tolist() == LEAD_STEPS
        assert sample["accompaniment"].tolist() == BASS_STEPS
    coarse = samples_of(tmp_path, "piano_roll", steps_per_beat=2, bpm=60)[0]
    assert coarse["melody"].tolist() == [[0, 8, 72, 1], [12, 16, 74, 1]]
    assert coarse["beat_times"].tolist() == list(range(9))


def test_the_parts_of_a_piece_stay_in_one_split(tmp_path):
    for number in range(24):
        save_measures(
            tmp_path / f"s/op_{number // 3}_{number % 3 + 1}.npz", random_roll(number, 16)
        )

    def pieces_in_both(**dataset):
        _, splits = shard(tmp_path, kind="piano_roll", source=tmp_path / "s", **dataset)
        train, test = ({sample["source"][:4] for sample in splits[s]} for s in ("train", "test"))
        return train & test

    assert not pieces_in_both()
    assert pieces_in_both(keep_parts_together=False)


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["song_1", "song_2"], "keep_parts_together: false"),
        (["train/a_1", "train/b_1", "test/a_2"], "1 copies there were dropped: train/a_1"),
    ],
)
def test_names_that_spoil_the_split_get_a_warning(tmp_path, names, warning):
    for number, name in enumerate(names):
        save_measures(tmp_path / f"s/{name}.npz", random_roll(number, 16))
    record, _ = shard(tmp_path, kind="piano_roll", source=tmp_path / "s")
    assert warning in " ".join(messages_in(record))


def test_each_bad_roll_is_rejected_with_its_cause_and_no_pickle_runs(tmp_path):
    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder, roll = tmp_path / "s", random_roll(0, 32)
    save_measures(folder / "good.npz", roll, bpm=None)
    save_measures(folder / "code.npz", roll, title=Code())
    save_measures(folder / "short.npz", roll, num_measures=np.int64(3))
    save_measures(folder / "tempo.npz", roll, bpm=-1)
    save_measures(folder / "shape.npz", roll[:2])
    save_measures(folder / "silent.npz", roll * 0)
    np.savez(folder / "gap.npz", metadata={}, measure_0=roll, measure_2=roll)
    np.savez(folder / "list.npz", metadata=[1], measure_0=roll)
    np.savez(folder / "several.npz", roll[0], roll[1])
    np.savez_compressed(folder / "large.npz", np.zeros((88, 20_000), bool))
    np.save(folder / "objects.npy", np.array([Code()]))
    np.save(folder / "nan.npy", np.full((88, 4), np.nan))
    np.save(folder / "keys.npy", np.ones((84, 4)))
    (folder / "cut.npz").write_bytes((folder / "good.npz").read_bytes()[:-30])
    dataset = {"on_bad_file": "skip", "limits": {"member_mb": 1}}
    record, _ = shard(tmp_path, kind="piano_roll", source=folder, **dataset)
    reasons = {entry["file"].split(".")[0]: entry["reason"] for entry in record["rejected"]}
    expected = {
        "code": "open, which is not plain data",
        "short": "has 2 measures, and its metadata says 3",
        "tempo": "bpm: -1",
        "shape": "measure_0 has the shape (2, 88, 16)",
        "silent": "has no notes",
        "gap": "lacks measure_1",
        "list": "metadata is not a dict",
        "several": "has the entries arr_0, arr_1",
        "large": "raise limits.member_mb",
        "objects": "where numbers belong",
        "nan": "NaN",
        "keys": "(84, 4)",
        "cut": "not a zip file",
    }
    assert reasons.keys() == expected.keys()
    assert {name: why for name, why in reasons.items() if expected[name] not in why} == {}
    assert not (tmp_path / "ran").exists()
