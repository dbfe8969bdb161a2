"""Songs with a melody track, and piano rolls, written without everyrank's help."""

import random

import mido
import numpy as np

TICKS = 96


def track_of(name, notes, *messages):
    """Notes are (beat, beats, pitch), and messages are mido's with their time in ticks from 0."""
    events = [mido.MetaMessage("track_name", name=name), *messages]
    for start, length, pitch in sorted(notes):
        events.append(mido.Message("note_on", note=pitch, velocity=90, time=round(start * TICKS)))
        events.append(mido.Message("note_off", note=pitch, time=round((start + length) * TICKS)))
    events.sort(key=lambda event: event.time)
    times = [0, *(event.time for event in events)]
    return mido.MidiTrack(e.copy(time=e.time - t) for e, t in zip(events, times, strict=False))


def save(path, *tracks):
    path.parent.mkdir(parents=True, exist_ok=True)
    mido.MidiFile(ticks_per_beat=TICKS, tracks=list(tracks)).save(path)
    return path


def tune(seed, beats):
    dice = random.Random(seed)
    return [(beat, 1, dice.choice([72, 73, 74, 75])) for beat in range(beats)]


def write_duets(folder, count=20):
    """Each melody note has a major tenth below it, so only a model that listens can know it."""
    for number in range(count):
        melody = tune(number, 12 + number)
        below = [(start, length, pitch - 16) for start, length, pitch in melody]
        save(folder / f"{number}.mid", track_of("Lead", melody), track_of("Piano", below))
    return folder


def roll_of(part, steps):
    """Return the planes of sounding cells and of onsets."""
    roll = np.zeros((2, 88, steps), np.uint8)
    for start, length, pitch, is_onset in part:
        roll[0, pitch - 21, start : start + length] = 1
        roll[1, pitch - 21, start] = is_onset
    return roll


def random_roll(seed, steps=64):
    """It has long notes, repeated notes, and cells that start to sound without an onset."""
    dice = np.random.RandomState(seed)
    roll = np.zeros((4, 88, steps), np.uint8)
    for plane in (0, 2):
        for key, start, length in dice.randint((0, 0, 1), (88, steps, 80), (12, 3)):
            roll[plane, key, start : start + length] = 1
        roll[plane + 1] = roll[plane] & (dice.rand(88, steps) < 0.03)
    return roll


def save_measures(path, roll, steps=16, **metadata):
    measures = np.split(roll, range(steps, roll.shape[2], steps), axis=2)
    metadata = {"time_signature_idx": 0, "bpm": 100, "num_measures": len(measures)} | metadata
    path.parent.mkdir(parents=True, exist_ok=True)
    entries = {f"measure_{number}": measure for number, measure in enumerate(measures)}
    np.savez_compressed(path, metadata=metadata, **entries)
    return path
