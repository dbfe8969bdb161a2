"""`model.mode: accompany`: what the model sees, what is measured, and the songs that come out."""

import itertools
import random

import mido
import numpy as np
import pytest
import symusic
import torch
from helpers import on_ranks, result_of, sharded_study, train_here
from music_lab import random_roll, save, save_measures, track_of, tune, write_duets
from scipy.spatial.distance import jensenshannon

from everyrank import ShardDataset
from everyrank.cli import main
from everyrank.data.sources.midi.parts import as_part
from everyrank.data.sources.midi.song import Note
from everyrank.tasks.base import SampleSpan
from everyrank.tasks.finished import FinishedRun
from everyrank.tasks.language.packing import NO_TARGET
from everyrank.tasks.piano.accompaniment import metrics, player, tokens
from everyrank.tasks.piano.accompaniment.task import AccompanimentTask
from everyrank.tasks.piano.panels import panels
from everyrank.tasks.piano.settings import Piano, Sampling
from everyrank.train.batches import read_rows
from everyrank.train.epochs import build_rows
from everyrank.utils.errors import DataError

MODEL = {"width": 32, "layers": 1, "heads": 2, "feed_forward": 48, "max_seq_len": 48}
MODEL |= {"mode": "accompany", "accompany": {"songs": 3, "beats": 12}}
DUET = {"task": "piano", "dataset": "songs", "global_batch": 4, "micro_batch": 4, "model": MODEL}
DUET |= {"evaluate_every": 0}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("duet")
    for number in range(5):
        save_measures(folder / f"rolls/{number}.npz", random_roll(number, 32))
    songs = {"kind": "midi", "source": write_duets(folder / "songs")}
    datasets = {"songs": songs | {"melody": "lead"}, "merged": songs}
    datasets["rolls"] = {"kind": "piano_roll", "source": folder / "rolls"}
    continuing = DUET | {"steps": 1, "model": MODEL | {"mode": "continue"}}
    spread = DUET | {"steps": 3, "micro_batch": 2, "test_batch": 3}
    spread["model"] = MODEL | {"transpose": 2, "lookahead": 2}
    experiments = {
        "duet": DUET | {"steps": 200, "optimizer": {"lr": 1e-2}},
        "warm": DUET | {"steps": 1, "init_from": "duet", "dataset": "rolls"},
        "no_melody": DUET | {"dataset": "merged"},
        "continuing": continuing | {"dataset": "rolls"},
        "one": spread,
        "two": spread | {"world_size": 2},
        "sharded": spread | {"world_size": 2, "shard_weights": True},
        "split": spread | {"tensor_parallel": 2},
        "fsdp": spread | {"world_size": 2, "strategy": "fsdp"},
    }
    experiments["silent"] = experiments["sharded"] | {
        "model": spread["model"] | {"accompany": {"songs": 0}}
    }
    study = sharded_study(folder, datasets, experiments)
    train_here(study, "duet")
    return study


def task_with(**model):
    settings = Piano.model_validate(DUET | {"model": MODEL | model})
    return AccompanimentTask(settings, {"steps_per_beat": 4})


def random_part(seed, beats=8):
    dice = random.Random(seed)
    starts = [dice.randrange(4 * beats) for _ in range(2 * beats)]
    notes = [(s, dice.randint(1, min(9, 4 * beats - s)), dice.randint(40, 80), 1) for s in starts]
    return as_part(notes)


def whole(melody, accompaniment, task):
    sample = {"melody": melody, "accompaniment": accompaniment, "beat_times": np.arange(9.0)}
    return task.prepare([[SampleSpan(sample, 0, len(task.encode(sample)))]], True)


@pytest.mark.parametrize("lookahead", [0, 1, 3])
def test_no_accompaniment_token_sees_melody_beyond_the_lookahead(lookahead):
    task = task_with(lookahead=lookahead, max_seq_len=256)
    model, accompaniment = task.build_model(), random_part(0)

    @torch.no_grad()
    def logits_up_to(beat, melody):
        batch = whole(melody, accompaniment, task)
        scored = batch["targets"] != NO_TARGET
        end = (batch["targets"][scored] == tokens.BEAT).nonzero()[beat, 0]
        return task.logits(model, batch)[scored][: end + 1]

    for beat in range(1, 5):
        melody, horizon = random_part(beat), 4 * (beat + lookahead)
        past = melody[melody[:, 0] < horizon]
        past[:, 1] = np.minimum(past[:, 1], horizon - past[:, 0])  # Nor does it see when notes end.
        seen = logits_up_to(beat, melody)
        later, earlier = (as_part([*past, (horizon - early, 1, 99, 1)]) for early in (0, 1))
        torch.testing.assert_close(logits_up_to(beat, later), seen, rtol=0, atol=1e-6)
        assert (logits_up_to(beat, earlier) - seen).abs().max() > 1e-4


@pytest.mark.parametrize("training", [True, False])
def test_each_accompaniment_token_is_scored_once_and_no_other(lab, training):
    task, split = task_with(lookahead=2), ShardDataset(lab.layout.data("songs") / "train")
    rows = build_rows(task, split, np.arange(len(split)), training)
    batch = task.prepare(read_rows(split, rows, range(len(rows))), training)
    expected = sorted(
        name
        for sample in split
        for pitch in sample["accompaniment"][:, 2]
        for name in ("Position_0", f"Pitch_{pitch}", "Duration_4", "Beat_None")
    )
    for scored in [batch] if training else [batch, batch["wrong_melody"]]:
        targets = scored["targets"][scored["targets"] != NO_TARGET]
        assert sorted(tokens.VOCABULARY[token] for token in targets) == expected


def test_both_parts_are_transposed_alike_and_stay_on_the_keyboard():
    task, pitches = task_with(transpose=5), set()
    torch.manual_seed(0)
    for _ in range(60):
        batch = whole(as_part([(0, 1, 106, 1)]), as_part([(0, 1, 24, 1)]), task)
        pitches.add(tuple(tokens.VOCABULARY[token] for token in batch["inputs"][0, [2, 5]]))
    assert pitches == {(f"Melody_{106 + by}", f"Pitch_{24 + by}") for by in range(-3, 3)}


@pytest.mark.parametrize("lookahead", [0, 1, 3])
def test_the_generator_reads_no_further_than_it_must_and_sees_what_training_does(lookahead):
    torch.manual_seed(0)
    model = task_with(lookahead=lookahead, max_seq_len=2048).build_model().eval()
    melody, read, fed, played = random_part(1), [], [], []

    def live():
        for beat in range(8):
            read.append(beat)
            yield [(s % 4, length, p) for s, length, p, _ in melody.tolist() if s // 4 == beat]

    model.register_forward_pre_hook(
        lambda _, __, given: fed.extend(given["input_ids"][0].tolist()), with_kwargs=True
    )
    for beat, notes in enumerate(itertools.islice(player.play(model, live(), Sampling(), 0), 8)):
        assert len(read) == min(8, beat + lookahead)
        played += [(4 * beat + note.step, *note[1:]) for note in notes]
    in_training = tokens.encode(melody, as_part(played), 8, lookahead).tolist()
    assert played
    assert fed == in_training[: len(fed)]  # Each token once, so the cache was kept.
    assert fed.count(tokens.BEAT) == 7


@pytest.mark.parametrize("note", [(4, 1, 60), (0, 0, 60), (0, 1.5, 60), (0, 1, 120)])
def test_the_generator_refuses_a_note_off_the_grid_or_the_keyboard(lab, note):
    with pytest.raises(DataError, match="a step from 0 to 3"):
        next(player.accompany(lab.run("duet").folder, [[note]]))


def played_by(monkeypatch, logits, **sampling):
    """Return the notes of a model whose logits, with and without the melody, never change."""
    monkeypatch.setattr(player._Decoder, "_logits", lambda _: logits.clone())
    beats = player.play(task_with().build_model(), [[]] * 300, Sampling(**sampling), 0)
    return [note for beat in beats for note in beat]


def test_temperature_and_top_p_leave_the_rhythm_as_the_model_has_it(monkeypatch):
    logits = torch.full((2, len(tokens.VOCABULARY)), -30.0)
    logits[:, [tokens.POSITION, tokens.PITCH, tokens.DURATION]] = 0
    logits[:, tokens.BEAT] = -1.1  # A quarter of the beats are silent.
    notes = played_by(monkeypatch, logits, temperature=0.2, top_p=0.5)
    assert len(notes) == pytest.approx(225, abs=25)


def test_guidance_favours_the_pitch_that_the_melody_made_likelier(monkeypatch):
    logits = torch.full((2, len(tokens.VOCABULARY)), -30.0)
    logits[:, tokens.BEAT] = -10
    logits[:, [tokens.POSITION, tokens.PITCH, tokens.PITCH + 1, tokens.DURATION]] = 0
    logits[1, tokens.PITCH + 1] = -5
    plain, guided = ({n.pitch for n in played_by(monkeypatch, logits, guidance=g)} for g in (0, 1))
    assert (plain, guided) == ({21, 22}, {22})


def test_consonance_equals_a_count_of_every_pair_in_every_frame():
    melody, other = ([Note(s / 20, n / 20, p, 1) for s, n, p, _ in random_part(k)] for k in (1, 2))
    intervals = [
        (high - low) % 12
        for frame in range(40)
        for (a, m, high, _), (b, n, low, _) in itertools.product(random_part(1), random_part(2))
        if a <= frame < a + m and b <= frame < b + n
    ]
    consonant = sum(interval in (0, 3, 4, 7, 8, 9) for interval in intervals)
    assert metrics.consonant_pairs(melody, other) == (consonant, len(intervals))


def test_copying_the_melody_and_staying_silent_both_show_in_the_scores():
    melody, real = as_part([(4 * n, 4, 70 + n, 1) for n in range(8)]), random_part(3)

    def scores(generated):
        return metrics.scores([metrics.Excerpt("", melody, real, generated, np.arange(9) / 2)])

    copied, silent = scores(melody - (0, 0, 24, 0)), scores(melody[:0])
    assert (copied["consonance"], copied["consonance_without_copies"]) == (1, 0)
    assert (copied["copied_share"], copied["notes_per_second"]) == (1, 2)
    onsets = np.bincount(real[:, 0] % 4)
    assert copied["onset_jsd"] == pytest.approx(jensenshannon([1, 0, 0, 0], onsets, base=2) ** 2)
    assert (silent["consonance"], silent["pitch_jsd"], scores(real)["length_jsd"]) == (0, 1, 0)


def test_a_model_that_listens_shows_it_in_its_metrics_and_the_report(lab):
    result = result_of(lab, "duet")
    found = result["metrics"]
    assert found["test_wrong_melody_loss"] > 0.5 > 0.1 > found["test_loss"]
    assert found["test_consonance"] > 0.9
    assert (found["test_real_consonance"], found["test_real_notes_per_second"]) == (1, 2)
    assert all(check["passed"] for check in result["checks"])
    (panel,) = panels(FinishedRun(lab.run("duet").folder, result, {}, None))
    assert [clip.name.split()[1] for clip in panel.clips] == ["generated", "real"] * 3
    melody, accompaniment = (bars[0] for bars in panel.clips[1].figure.axes[0].containers)
    assert melody.get_facecolor() != accompaniment.get_facecolor()
    assert len(panel.clips[1].notes) == 24


def test_piano_rolls_train_in_both_modes_and_from_a_run_on_midi(lab):
    assert train_here(lab, "warm")["init_from"]["missing"] == []
    assert "test_wrong_melody_loss" not in result_of(lab, "warm")["metrics"]  # One held-out song.
    assert "test_consonance" not in train_here(lab, "continuing")["metrics"]
    with pytest.raises(DataError, match="is not a finished run of piano with"):
        player.accompany(lab.run("continuing").folder, [])


def test_a_dataset_without_a_melody_is_refused(lab):
    with pytest.raises(DataError, match=r"merged: has no melody .* melody: NAME"):
        train_here(lab, "no_melody")


def accompanied(lab, path, *options):
    out = path.with_name("out") / "song.mid"
    arguments = ["accompany", lab.run("duet").folder, path, "--out", out, *options]
    assert main(list(map(str, arguments))) == 0
    return out.read_bytes()


def test_the_command_keeps_the_melody_its_tempo_and_its_metre(lab, tmp_path):
    conductor = [
        mido.MetaMessage("set_tempo", tempo=1_400_000),
        mido.MetaMessage("time_signature", numerator=3, denominator=4),
        mido.MetaMessage("set_tempo", tempo=251_003, time=1000),
    ]
    controls = mido.Message("program_change", program=73), mido.Message("pitchwheel", pitch=9)
    pedal = mido.Message("control_change", control=64, value=127, time=400)
    melody = [(3 + start, 0.97, pitch) for start, _, pitch in tune(99, 40)]  # Past the context.
    tracks = track_of("Bass", [(0, 9, 30)]), track_of("LEAD", melody, *controls, pedal)
    path = save(tmp_path / "a.mid", track_of("", [], *conductor), *tracks)
    given, song = symusic.Score(path), symusic.Score.from_midi(accompanied(lab, path))
    assert [track.name for track in song.tracks] == ["melody", "accompaniment"]
    song.tracks[0].name = "LEAD"
    assert song.tracks[0] == given.tracks[1]
    assert (song.tempos, song.time_signatures) == (given.tempos, given.time_signatures)
    played = {(note.time / 96, note.pitch + 16) for note in song.tracks[1].notes}
    assert len(played & {(start, pitch) for start, _, pitch in melody}) >= 36


def test_the_command_is_seeded_and_takes_a_lone_track_of_any_name(lab, tmp_path):
    path = save(tmp_path / "a.mid", track_of("Flute", tune(5, 4)))
    wild = "--temperature", 3, "--top-p", 1
    a, b, c = (accompanied(lab, path, *wild, "--seed", seed) for seed in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize(
    ("tracks", "options", "message"),
    [
        ({"A": [(0, 1, 60)], "B": [(0, 1, 50)]}, [], "1 (A), 2 (B). Choose one with --melody"),
        ({"A": [(0, 1, 60)]}, ["--melody", "2"], "has no melody track 2"),
        ({"A": [(0, 1, 120)]}, [], "off the piano's 88 keys"),
        ({"A": []}, [], "a.mid: has no notes"),
        ({"A": [(0, 1, 60)]}, ["--temperature", "0"], "temperature"),
        ({"A": [(0, 1, 60)]}, ["--out", "a.mid"], "the melody's own file"),
    ],
)
def test_the_command_names_what_is_wrong(
    lab, tmp_path, monkeypatch, capsys, tracks, options, message
):
    monkeypatch.chdir(tmp_path)
    path = save(tmp_path / "a.mid", *itertools.starmap(track_of, tracks.items()))
    with pytest.raises(SystemExit):
        accompanied(lab, path, *options)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_weights_and_the_scores_are_the_same_however_the_run_is_spread(lab):
    train_here(lab, "one")
    on_ranks(2, lab, "two", "sharded", "silent", "split", "fsdp")
    one = result_of(lab, "one")
    for name in ("two", "sharded", "silent", "split", "fsdp"):
        result = result_of(lab, name)
        assert all(check["passed"] for check in result["checks"])
        (scores,), (expected,) = result["evaluations"], one["evaluations"]
        for loss in ("test_loss", "test_wrong_melody_loss"):
            assert scores[loss] == pytest.approx(expected[loss], rel=1e-4)
        assert ("test_consonance" in scores) == (name != "silent")
        if name in ("two", "sharded", "silent"):
            assert result["weights_sha256"] == one["weights_sha256"]
            assert scores.items() <= expected.items()
