"""The notes of a MusicXML score, as written: repeats are not played out."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from everyrank.data.sources.midi.song import (
    DEFAULT_VELOCITY,
    TIME_SIGNATURE,
    Message,
    Note,
    Song,
    TempoMap,
    Track,
    check_length,
    meta_event,
)
from everyrank.utils.errors import BadFile


def read_song(path: Path) -> Song:
    if find_spec("music21") is None:
        raise BadFile("MusicXML needs the package music21; install it, or export as MIDI")
    from music21 import converter

    # Without these arguments music21 keeps, and later loads, a pickle of each score.
    score: Any = converter.parseFile(path, format="musicxml", forceSource=True, storePickle=False)
    score.toSoundingPitch(inPlace=True)
    tempos = [
        (start, end, 60 / (mark.getQuarterBPM() or 120))
        for start, end, mark in score.metronomeMarkBoundaries()
    ]

    def seconds(beat: float) -> float:
        return float(sum((min(beat, end) - at) * pace for at, end, pace in tempos if at < beat))

    tracks, metres = [], {}
    for part in score.parts:
        for metre in part.flatten().getElementsByClass("TimeSignature"):
            data = bytes([metre.numerator, metre.denominator.bit_length() - 1, 24, 8])
            metres[float(metre.offset)] = meta_event(TIME_SIGNATURE, data)
        bars = list(part.getElementsByClass("Measure")[:2])
        if bars[1:] and bars[0].paddingLeft and 0 in metres:  # The metre starts after a pickup.
            metres.setdefault(float(bars[1].offset), metres[0])
        notes: list[Note] = []
        tied: dict[int, int] = {}
        for element in part.flatten().getElementsByClass(("Note", "Chord")):
            if "Harmony" in element.classes:
                continue
            start, end = seconds(element.offset), seconds(element.offset + element.quarterLength)
            for written in element.notes if element.isChord else [element]:
                pitch, tie = written.pitch.midi, written.tie.type if written.tie else None
                if tie in ("continue", "stop") and pitch in tied:
                    first = notes[tied[pitch]]
                    notes[tied[pitch]] = first._replace(duration=end - first.start)
                else:
                    tied[pitch] = len(notes)
                    velocity = written.volume.velocity or DEFAULT_VELOCITY
                    notes.append(Note(start, end - start, pitch, velocity))
        if notes:
            tracks.append(Track((part.partName or "").strip(), sorted(notes)))
    check_length(sum(len(track.notes) for track in tracks), seconds(score.highestTime))
    tempo = TempoMap([(0, 0.5), *((float(at), pace) for at, _, pace in tempos)])
    return Song(tracks, tempo, [Message(*metre) for metre in sorted(metres.items())])
