"""The `small` accompanist on one core, beside the speed of the music itself."""

import random
import time
from argparse import Namespace
from pathlib import Path

import torch
from common import run_folder, write_study

from everyrank.data.sources.midi.song import Note, Song, TempoMap, Track
from everyrank.data.sources.midi.writer import to_midi
from everyrank.tasks.piano.accompaniment.player import accompany
from suites import LITTLE_UNTIMED_WORK, Race, Rival, shard, train

_BEATS, _BEATS_PER_S = 128, 2
_ARPEGGIO = (-24, -20, -17, -12)
"""A note on every sixteenth: 8 a second, where POP909's accompaniments have 5.6."""


def _melody(seed: int) -> list[int]:
    return random.Random(seed).choices(range(67, 79), k=_BEATS)


def _write_songs(folder: Path) -> Path:
    folder.mkdir()
    for seed in range(10):
        melody, accompaniment = Track("melody"), Track("accompaniment")
        for beat, pitch in enumerate(_melody(seed)):
            melody.notes.append(Note(beat, 1, pitch, 80))
            for step, interval in enumerate(_ARPEGGIO):
                accompaniment.notes.append(Note(beat + step / 4, 0.25, pitch + interval, 60))
        song = Song([melody, accompaniment], TempoMap([(0, 1)]))
        (folder / f"{seed}.mid").write_bytes(to_midi(song))
    return folder


def _beats_per_s(run: Path) -> float:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    beats = accompany(run, ([(0, 4, pitch)] for pitch in _melody(seed=10)))
    started = time.perf_counter()
    notes = sum(map(len, beats))
    seconds = time.perf_counter() - started
    torch.set_num_threads(threads)
    if notes < 3 * _BEATS:
        raise SystemExit(f"the model played {notes} notes in {_BEATS} beats, too few to time")
    return _BEATS / seconds


def races(folder: Path, options: Namespace) -> list[Race]:
    """The time depends on how many notes are played, so the model first learns their rhythm."""
    songs = {"kind": "midi", "source": _write_songs(folder / "songs"), "melody": "melody"}
    model = {"mode": "accompany", "preset": "small", "accompany": {"songs": 0}}
    duet = {"task": "piano", "dataset": "songs", "device": "cpu", "model": model, "steps": 50}
    duet |= {"global_batch": 1, "micro_batch": 1, "evaluate_every": 0} | LITTLE_UNTIMED_WORK
    study = write_study(folder, {"songs": songs}, {"duet": duet})
    shard(study, "songs")
    train(study, "duet", ranks=1)
    run, music = run_folder(study, "duet"), Rival("the music, at 120 bpm", lambda: _BEATS_PER_S)
    return [Race("Accompanying on one core, small", "beats/s", lambda: _beats_per_s(run), [music])]
