"""Reads a Standard MIDI File.

symusic's parser is not used for this. It drops notes that never end, and notes in running status
after a system message, without a word. It refuses SMPTE timing, and overlays format 2's tracks.
"""

import bisect
import struct
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from everyrank.data.sources.midi.drums import Drums
from everyrank.data.sources.midi.song import (
    Message,
    Note,
    Song,
    TempoMap,
    Track,
    check_length,
    meta_event,
)
from everyrank.utils.errors import BadFile

_NOTE_OFF, _NOTE_ON, _CONTROL, _PROGRAM, _PRESSURE = 0x80, 0x90, 0xB0, 0xC0, 0xD0
_META, _TEMPO, _END_OF_TRACK, _SUSTAIN = 0xFF, 0x51, 0x2F, 64
_TRACK_NAME, _SIGNATURES = 0x03, (0x58, 0x59)
_SYSTEM_EXCLUSIVE, _BANK, _ALL_SOUND_OFF, _RESET_CONTROLLERS = 0xF0, 0, 120, 121
_ALL_NOTES_OFF = range(123, 128)  # The changes of mode that follow 123 end all notes too.
_SYSTEM_DATA_BYTES = {0xF1: 1, 0xF2: 2, 0xF3: 1}
_MOST_EVENTS = 1_500_000
# A string has died away by then. Many arrangements hold the pedal down for minutes.
_LONGEST_RING_S = 8.0


class _Event(NamedTuple):
    tick: int
    track: int
    status: int
    first: int
    second: int
    data: bytes = b""


def _midi_chunk(data: bytes) -> bytes:
    if data[:4] == b"RIFF" and data[8:12] == b"RMID":
        at = 12
        while at + 8 <= len(data):
            size = int.from_bytes(data[at + 4 : at + 8], "little")
            if data[at : at + 4] == b"data":
                return data[at + 8 : at + 8 + size]
            at += 8 + size + size % 2
    return data


def _tracks(data: bytes, declared: int) -> list[bytes]:
    tracks: list[bytes] = []
    at = 8 + int.from_bytes(data[4:8], "big")
    while at + 8 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 8], "big")
        if data[at : at + 4] == b"MTrk":
            if at + 8 + size > len(data):
                raise BadFile(f"is cut short inside track {len(tracks) + 1}")
            tracks.append(data[at + 8 : at + 8 + size])
        at += 8 + size
    if len(tracks) < declared:
        raise BadFile(f"is cut short: it has {len(tracks)} of its {declared} tracks")
    return tracks


def _events(data: bytes, track: int) -> Iterator[_Event]:
    at = tick = running = 0

    def variable_length() -> int:
        nonlocal at
        value = 0
        for _ in range(4):
            value, at = value << 7 | data[at] & 0x7F, at + 1
            if data[at - 1] < 0x80:
                return value
        raise BadFile(f"has a number of over four bytes in track {track + 1}")

    while at < len(data):
        tick += variable_length()
        status = running
        if data[at] >= 0x80:
            status, at = data[at], at + 1
        if status in (_META, 0xF0, 0xF7):
            kind, at = (data[at], at + 1) if status == _META else (None, at)
            size = variable_length()
            if kind == _END_OF_TRACK:
                break
            if kind == _TEMPO and (tempo := int.from_bytes(data[at : at + min(size, 3)], "big")):
                yield _Event(tick, track, _META, _TEMPO, tempo)
            elif status == _SYSTEM_EXCLUSIVE or kind in (_TRACK_NAME, *_SIGNATURES):
                yield _Event(tick, track, status, kind or 0, 0, data[at : at + size])
            at += size
        elif status >= 0xF0:
            at += _SYSTEM_DATA_BYTES.get(status, 0)
        elif not status:
            raise BadFile(f"has data before any status byte in track {track + 1}")
        elif status & 0xF0 in (_PROGRAM, _PRESSURE):
            if status & 0xF0 == _PROGRAM and at < len(data):
                yield _Event(tick, track, status, min(data[at], 127), 0)
            running, at = status, at + 1
        else:
            yield _Event(tick, track, status, min(data[at], 127), min(data[at + 1], 127))
            running, at = status, at + 2
    yield _Event(tick, track, _META, _END_OF_TRACK, 0)


def _with_lost_releases(events: list[_Event]) -> Iterator[_Event]:
    """End a note that is never released when its key is next struck, or released in any track.

    Otherwise each later release would be taken for that of the note before.
    """
    unreleased: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    strays: dict[tuple[int, int], list[int]] = defaultdict(list)
    next_strike: dict[int, int] = {}
    last_strike: dict[tuple[int, int, int], int] = {}
    for place, event in enumerate(events):
        key = (event.track, event.status & 0x0F, event.first)
        if event.status & 0xF0 == _NOTE_ON and event.second:
            if key in last_strike:
                next_strike[last_strike[key]] = place
            last_strike[key] = place
            unreleased[key].append(place)
        elif event.status & 0xF0 in (_NOTE_ON, _NOTE_OFF):
            if unreleased[key]:
                unreleased[key].pop()
            else:
                strays[key[1:]].append(place)
    releases = defaultdict(list)
    for (track, channel, pitch), places in unreleased.items():
        for place in places:
            later = strays[channel, pitch]
            ends = [next_strike.get(place, len(events)), *later[bisect.bisect(later, place) :][:1]]
            releases[min(ends)].append((track, _NOTE_OFF | channel, pitch, 0))
    for place, event in enumerate(events):
        yield from (_Event(event.tick, *release) for release in releases.get(place, ()))
        yield event


def _ticks_per_second(division: int) -> float:
    frames = 256 - (division >> 8)
    return (30000 / 1001 if frames == 29 else frames) * (division & 0xFF)


class _Player:
    """Follows keys and pedals through time, and collects the notes that sound."""

    def __init__(self, division: int, sustain_pedal: bool, by_channel: bool) -> None:
        self._tracks: dict[int, Track] = defaultdict(lambda: Track(""))
        self._names: dict[int, str] = {}
        self._by_channel = by_channel
        self.tempos: list[tuple[float, float]] = []
        self.signatures: list[Message] = []
        # SMPTE time has no beats. It gets MIDI's default tempo, of two beats a second.
        self.ticks_per_beat = division if division < 0x8000 else _ticks_per_second(division) / 2
        self._beat = 0.0
        self._division, self._uses_pedal, self._now = division, sustain_pedal, 0.0
        self._held: dict[tuple[int, int, int], deque[tuple[float, int]]] = defaultdict(deque)
        self._ringing: dict[int, list[tuple[int, Note]]] = {}
        self._drums = Drums()

    def _part(self, track: int, channel: int) -> Track:
        return self._tracks[channel if self._by_channel else track]

    def tracks(self) -> list[Track]:
        """Return those with notes. In a file of one track, each channel counts as a track."""
        found = {number: track for number, track in sorted(self._tracks.items()) if track.notes}
        check_length(0, self._now)
        for number, track in found.items():
            track.notes.sort()
            track.name = self._names.get(0 if self._by_channel else number, "")
            if self._by_channel and len(found) > 1:
                track.name = f"channel {number + 1}"
        return list(found.values())

    def _seconds_per_tick(self, tempo: int) -> float:
        if self._division < 0x8000:
            return tempo / 1e6 / self._division
        return 1 / _ticks_per_second(self._division)

    def play(self, events: list[_Event]) -> None:
        since, at_tick, pace = self._now, 0, self._seconds_per_tick(500_000)
        first_beat = self._beat
        self.tempos.append((first_beat, pace * self.ticks_per_beat))
        in_time = sorted(events, key=lambda event: event.tick)
        for tick, track, status, first, second, data in _with_lost_releases(in_time):
            self._now = since + (tick - at_tick) * pace
            self._beat = first_beat + tick / self.ticks_per_beat
            kind, channel = status & 0xF0, status & 0x0F
            if status == _META and first == _TEMPO:
                since, at_tick, pace = self._now, tick, self._seconds_per_tick(second)
                self.tempos.append((self._beat, pace * self.ticks_per_beat))
            elif status == _META and first == _TRACK_NAME:
                name = data.decode(errors="replace").strip("\0 ")
                self._names[track] = self._names.get(track) or name
            elif status == _META and first in _SIGNATURES:
                self.signatures.append(Message(self._beat, meta_event(first, data[:4])))
            elif status == _META:
                for key in [key for key in self._held if key[0] == track]:
                    while self._held[key]:
                        self._release(key)
            elif status == _SYSTEM_EXCLUSIVE:
                self._drums.hear(data)
            elif kind == _NOTE_ON and second:
                if self._drums.play_on(channel):
                    continue
                self._damp(channel, first)
                self._held[track, channel, first].append((self._now, second))
            elif kind in (_NOTE_ON, _NOTE_OFF):
                self._release((track, channel, first))
            else:
                if kind == _CONTROL:
                    self._control(channel, first, second)
                if not self._drums.play_on(channel):
                    message = bytes([kind, first] if kind == _PROGRAM else [kind, first, second])
                    self._part(track, channel).controls.append(Message(self._beat, message))
        for channel in list(self._ringing):
            self._pedal(channel, down=False)

    def _control(self, channel: int, controller: int, value: int) -> None:
        if controller == _BANK:
            self._drums.select_bank(channel, value)
        elif controller == _SUSTAIN and self._uses_pedal:
            self._pedal(channel, down=value >= 64)
        elif controller == _RESET_CONTROLLERS:
            self._pedal(channel, down=False)
        elif controller == _ALL_SOUND_OFF or controller in _ALL_NOTES_OFF:
            for key in [key for key in self._held if key[1] == channel]:
                # A track's opening reset is not meant for the notes that start with it.
                while self._held[key] and self._held[key][0][0] < self._now:
                    self._release(key)
            if controller == _ALL_SOUND_OFF:
                self._damp(channel)

    def _release(self, key: tuple[int, int, int]) -> None:
        if self._held[key]:
            (start, velocity), (track, channel, pitch) = self._held[key].popleft(), key
            note = Note(start, self._now - start, pitch, velocity)
            if channel in self._ringing:
                self._ringing[channel].append((track, note))
            else:
                self._part(track, channel).notes.append(note)

    def _damp(self, channel: int, only: int | None = None) -> None:
        """End the notes that the pedal holds: all, or those of a key that is struck again."""
        ringing = self._ringing.get(channel, [])
        for track, note in ringing:
            if only in (None, note.pitch):
                duration = min(self._now - note.start, note.duration + _LONGEST_RING_S)
                self._part(track, channel).notes.append(note._replace(duration=duration))
        ringing[:] = [(track, note) for track, note in ringing if only not in (None, note.pitch)]

    def _pedal(self, channel: int, down: bool) -> None:
        if down:
            self._ringing.setdefault(channel, [])
        else:
            self._damp(channel)
            self._ringing.pop(channel, None)


def read_song(data: bytes, sustain_pedal: bool = True) -> Song:
    """Return every note but the drums'. One that never ends lasts to the end of its track."""
    data = _midi_chunk(data)
    if data[:4] != b"MThd" or len(data) < 14:
        raise BadFile("is not a MIDI file: it does not start with a whole MThd header")
    layout, declared, division = struct.unpack(">HHH", data[8:14])
    if not (division & 0xFF if division >= 0x8000 else division):
        raise BadFile("has a time division of zero")
    tracks: list[list[_Event]] = []
    try:
        for number, track in enumerate(_tracks(data, declared)):
            room = _MOST_EVENTS - sum(map(len, tracks))
            tracks.append(list(islice(_events(track, number), room + 1)))
            if len(tracks[-1]) > room:
                raise BadFile(f"has more than {_MOST_EVENTS:,} events; cut it into several files")
    except IndexError as error:
        raise BadFile("has a track that ends in the middle of an event") from error
    check_length(sum(e.status & 0xF0 == _NOTE_ON and e.second > 0 for t in tracks for e in t), 0)
    player = _Player(division, sustain_pedal, by_channel=len(tracks) == 1)
    for sequence in tracks if layout == 2 else [[event for track in tracks for event in track]]:
        player.play(sequence)
    tempo = TempoMap(player.tempos or [(0, 0.5)])
    return Song(player.tracks(), tempo, player.signatures, max(1, round(player.ticks_per_beat)))


def read_notes(data: bytes, sustain_pedal: bool = True) -> list[Note]:
    return read_song(data, sustain_pedal).notes
