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
from everyrank.data.sources.midi.song import TempoMap
from everyrank.data.sources.named_splits import without_split_words
from everyrank.data.sources.piano_roll import files as rolls
from everyrank.data.sources.piano_roll.settings import PianoRoll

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
                self.warnings.append(
                    f"by their names, all {len(found):,} files are parts of one piece, and stay in "
                    "one split. If they are not, add  keep_parts_together: false"
                )
        return Source(items, len(found), self.info(has_melody=True), found)

    def _read(self, name: str, path: Path) -> Sample:
        entries = rolls.entries_of(path, self.dataset.limits.member_bytes)
        if rolls.METADATA in entries:
            return self._of_measures(*rolls.read_measures(entries))
        return self._of_plain(rolls.read_plain(entries))

    def _of_measures(self, roll: rolls.Roll, bpm: float | None) -> Sample:
        grid = parts.Grid(TempoMap([(0, 60 / (bpm or self.dataset.bpm))]))
        melody, accompaniment = rolls.notes_of(*roll[:2]), rolls.notes_of(*roll[2:])
        notes = sorted(grid.notes(np.concatenate([melody, accompaniment])))
        beats = -(-roll.shape[2] // parts.STEPS_PER_BEAT)
        return self.tokenize(notes) | parts.fields_of(melody, accompaniment, grid, beats)

    def _of_plain(self, roll: rolls.Roll) -> Sample:
        grid = parts.Grid(TempoMap([(0, 60 / self.dataset.bpm)]))
        notes = grid.notes(rolls.notes_of(roll), self.dataset.steps_per_beat)
        sample, both = self.tokenize(notes), grid.part(notes)
        is_top, beats = parts.is_highest(both), -(-roll.shape[1] // self.dataset.steps_per_beat)
        return sample | parts.fields_of(both[is_top], both[~is_top], grid, beats)


def _with_one_identity_a_piece(items: Iterable[Item | Rejected]) -> Iterator[Item | Rejected]:
    """Give every part the checksum of the first, so that copies of a piece stay together too."""
    identities: dict[str, str | None] = {}
    for item in items:
        if isinstance(item, Item):
            piece = _piece_of(item.fields["source"])
            item = replace(item, identity=identities.setdefault(piece, item.identity))
        yield item
