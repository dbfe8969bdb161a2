"""Writes a `Song` as a Standard MIDI File, with the events that `smf` has kept as they were."""

import struct
from collections.abc import Iterable, Iterator

import numpy as np

from everyrank.data.sources.midi.song import Song, Track, meta_event

_NOTE_OFF, _NOTE_ON, _TRACK_NAME, _TEMPO, _END_OF_TRACK = 0x80, 0x90, 0x03, 0x51, 0x2F
Event = tuple[int, bytes]


def _variable_length(value: int) -> bytes:
    groups = [value & 0x7F]
    while value := value >> 7:
        groups.append(value & 0x7F | 0x80)
    return bytes(reversed(groups))


def _chunk(events: Iterable[Event]) -> bytes:
    """Events on the same tick stay in the order given."""
    data, now = bytearray(), 0
    for tick, message in sorted(events, key=lambda event: event[0]):
        data += _variable_length(tick - now) + message
        now = tick
    data += b"\0" + meta_event(_END_OF_TRACK, b"")
    return b"MTrk" + struct.pack(">I", len(data)) + data


def _conductor(song: Song) -> Iterator[Event]:
    for beat, seconds in song.tempo.changes:
        microseconds = round(seconds * 1e6).to_bytes(3, "big")
        yield round(beat * song.ticks_per_beat), meta_event(_TEMPO, microseconds)
    for beat, message in song.signatures:
        yield round(beat * song.ticks_per_beat), message


def _played(song: Song, track: Track, channel: int) -> Iterator[Event]:
    yield 0, meta_event(_TRACK_NAME, track.name.encode())
    for beat, (status, *data) in track.controls:
        yield round(beat * song.ticks_per_beat), bytes([status | channel, *data])
    notes = sorted(track.notes)
    ticks = np.rint(song.tempo.spans(notes) * song.ticks_per_beat).astype(int).clip(min=0)
    for (start, end), note in zip(ticks.tolist(), notes, strict=True):
        yield start, bytes([_NOTE_ON | channel, note.pitch, note.velocity])
        yield end, bytes([_NOTE_OFF | channel, note.pitch, 0])


def to_midi(song: Song) -> bytes:
    """Return a file of format 1, in which each track has a channel of its own."""
    tracks = [_played(song, track, channel) for channel, track in enumerate(song.tracks)]
    header = struct.pack(">4sIHHH", b"MThd", 6, 1, 1 + len(tracks), song.ticks_per_beat)
    return header + b"".join(map(_chunk, [_conductor(song), *tracks]))
