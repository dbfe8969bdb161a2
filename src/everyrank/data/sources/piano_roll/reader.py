"""Reads `kind: piano_roll`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.base import Item, Rejected, Source, one_sample_each
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.midi import parts
from everyrank.data.sources.midi.reader import NotesReader
from everyrank.data.sources.midi.song import Note, TempoMap, check_length
from everyrank.data.sources.named_splits import without_split_words
from everyrank.data.sources.piano_roll import files as rolls
from everyrank.data.sources.piano_roll.settings import PianoRoll
from everyrank.utils.findings.reading import ONE_PIECE

_PART_NUMBER = re.compile(r"(_\d+)?\.npz$", re.IGNORECASE)


def _piece_of(name: str) -> str:
    # Parts in train/ and test/ are one piece too, so that sharding warns of the leak.
    folder, _, file = name.rpartition("/")
    return f"{without_split_words(folder)}/{_PART_NUMBER.sub('', file)}"


class PianoRollReader(NotesReader):
    dataset: PianoRoll

    def open_files(self, files: dict[str, Path]) -> Source:
        found = with_suffix(files, ".npz", ".npy")
        items = self.counted(one_sample_each(self, found, self._read))
        if self.dataset.keep_parts_together:
            items = _with_one_identity_a_piece(items)
            if len(found) > 1 and len(set(map(_piece_of, found))) == 1:
                ONE_PIECE.report(
                    f"by their names, all {len(found):,} files are parts of one piece, and stay in "
                    "one split. If they are not, add  keep_parts_together: false"
                )
        return Source(items, len(found), self.info(has_melody=True), found)

    def _read(self, name: str, path: Path) -> Sample:
        entries = rolls.entries_of(path, self.dataset.limits.member_bytes)
        if rolls.METADATA in entries:
            return self._of_measures(*rolls.read_measures(entries))
        if rolls.PYPIANOROLL in entries:
            return self._of_tracks(*rolls.read_pypianoroll(entries))
        roll, steps_per_beat = (
            rolls.read_plain(entries, self.dataset.pitch_axis),
            self.dataset.steps_per_beat,
        )
        beats = -(-roll.shape[1] // steps_per_beat)
        check_length(0, beats * 60 / self.dataset.bpm)
        return self._of_tracks([("", rolls.notes_of(roll))], steps_per_beat, None, beats)

    def _of_measures(self, roll: rolls.Roll, bpm: float | None) -> Sample:
        grid = parts.Grid(TempoMap([(0, 60 / (bpm or self.dataset.bpm))]))
        beats = -(-roll.shape[2] // parts.STEPS_PER_BEAT)
        check_length(0, float(grid.tempo.seconds(beats)))
        melody, accompaniment = rolls.notes_of(*roll[:2]), rolls.notes_of(*roll[2:])
        notes = sorted(grid.notes(np.concatenate([melody, accompaniment])))
        return self.tokenize(notes) | parts.fields_of(melody, accompaniment, grid, beats)

    def _of_tracks(
        self,
        tracks: list[tuple[str, parts.Part]],
        steps_per_beat: int,
        tempo: TempoMap | None,
        beats: int = 0,
    ) -> Sample:
        """The melody is the track of that name, or else the highest notes."""
        grid = parts.Grid(tempo or TempoMap([(0, 60 / self.dataset.bpm)]))
        named, others = list[Note](), list[Note]()
        for name, part in tracks:
            is_melody = name.strip().casefold() == "melody"
            (named if is_melody else others).extend(grid.notes(part, steps_per_beat))
        notes = sorted(named + others) if tracks[1:] else named + others
        check_length(0, max((note.start + note.duration for note in notes), default=0))
        sample, melody, rest = self.tokenize(notes), grid.part(named), grid.part(others)
        if not named:
            is_top = parts.is_highest(rest)
            melody, rest = rest[is_top], rest[~is_top]
        return sample | parts.fields_of(melody, rest, grid, beats)


def _with_one_identity_a_piece(items: Iterable[Item | Rejected]) -> Iterator[Item | Rejected]:
    """Give every part the checksum of the first, so that copies of a piece stay together too."""
    identities: dict[str, str | None] = {}
    for item in items:
        if isinstance(item, Item):
            piece = _piece_of(item.fields["source"])
            item = replace(item, identity=identities.setdefault(piece, item.identity))
        yield item
