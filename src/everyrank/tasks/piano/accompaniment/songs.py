"""`everyrank accompany`: from a file with a melody to a file with two tracks."""

import json
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from everyrank.data.shards.manifest import DATASET
from everyrank.data.sources.midi import parts
from everyrank.data.sources.midi.reader import read_song
from everyrank.data.sources.midi.song import Song, Track
from everyrank.data.sources.midi.writer import to_midi
from everyrank.tasks.piano.accompaniment.player import load_accompanist, play_part
from everyrank.tasks.piano.settings import Sampling
from everyrank.utils.errors import BadFile, DataError, describe
from everyrank.utils.progress import Progress, echo

_LOUDNESS = 0.75
"""The accompaniment's velocity, as a share of the melody's. The model has none of its own."""


def _track_in_training(run_folder: Path) -> int | str | list[str] | None:
    records = (folder / DATASET for folder in (run_folder, run_folder.absolute().parent))  # best/
    path = next(filter(Path.is_file, records), None)
    return json.loads(path.read_bytes())["settings"].get("melody") if path else None


def _melody_of(song: Song, chosen: int | str | None, run_folder: Path) -> Track:
    if chosen is not None:
        return parts.split_melody(song, chosen)[0]
    if len(song.tracks) == 1:
        (track,) = song.tracks
        if len(parts.split_melody(song, parts.HIGHEST)[0].notes) < len(track.notes) / 2:
            echo("the melody is mostly chords. To accompany their top notes, add --melody highest")
        return track
    is_named = any(track.name.casefold() == "melody" for track in song.tracks)
    trained = None if is_named else _track_in_training(run_folder)
    return parts.split_melody(song, trained or "melody")[0]


def _read(path: Path, chosen: int | str | None, run_folder: Path) -> tuple[Song, Track]:
    try:
        song = read_song(path, sustain_pedal=False)  # The pedal stays among the track's controls.
        if not song.tracks:
            raise BadFile("has no notes, drums aside")
    except Exception as error:  # music21 raises anything on bad input.
        reason = error if isinstance(error, BadFile) else f"cannot be read ({describe(error)})"
        raise DataError(f"{path}: {reason}. Name a MIDI or MusicXML file with a melody.") from error
    try:
        return song, _melody_of(song, chosen, run_folder)
    except BadFile as error:
        raise DataError(f"{path}: {error}. Choose one with --melody.") from error


def _without_overlaps(part: parts.Part, end: int) -> parts.Part:
    """End each note by the time that its key is struck again, as one MIDI channel needs."""
    part, next_onset = part.copy(), dict[int, int]()
    for note in part[::-1]:
        note[1] = min(note[1], next_onset.get(note[2], end) - note[0])
        next_onset[note[2]] = note[0]
    return part


def accompany_file(
    run_folder: Path, path: Path, out: Path, track: int | str | None, sampling: Sampling, seed: int
) -> None:
    song, melody = _read(path, track, run_folder)
    if out.is_dir() or (out.exists() and out.samefile(path)):
        raise DataError(f"{out}: is a folder, or the melody's own file. Give --out another name.")
    grid = parts.Grid.fitted(song, melody.notes)
    if not len(heard := grid.part(melody.notes)):
        raise DataError(f"{path}: its melody is off the piano's 88 keys. Transpose it.")
    torch.set_num_threads(1)
    model = load_accompanist(run_folder)
    # Before the melody's first note, the model could only guess the key.
    beats = range(heard[0, 0] // parts.STEPS_PER_BEAT, parts.beats_in(heard))
    played, progress = [], Progress("accompany", len(beats), "beat")
    for part in play_part(model, heard, beats, sampling, seed):
        played.append(part)
        progress.advance()
    notes = grid.notes(_without_overlaps(np.concatenate(played), beats.stop * parts.STEPS_PER_BEAT))
    velocity = max(1, round(_LOUDNESS * statistics.median(n.velocity for n in melody.notes)))
    # A grid that is off the file's can begin before the file does.
    notes = [n._replace(velocity=velocity) for n in notes if n.start + n.duration > 0]
    tracks = [replace(melody, name="melody"), Track("accompaniment", notes)]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(to_midi(replace(song, tracks=tracks)))
    except OSError as error:
        raise DataError(f"{out}: {error.strerror}. Give --out another name.") from error
