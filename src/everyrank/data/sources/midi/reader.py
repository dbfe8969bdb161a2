"""Reads `kind: midi`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.base import Item, Reader, Rejected, Source, one_sample_each
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.midi import parts, scores, smf, tokens
from everyrank.data.sources.midi.settings import Midi
from everyrank.data.sources.midi.song import PIANO_KEYS, Note, Song
from everyrank.data.sources.named_splits import split_named
from everyrank.data.sources.records.base import find
from everyrank.data.sources.records.files import open_file
from everyrank.utils.errors import BadFile, DataError
from everyrank.utils.panels import Panel
from everyrank.utils.progress import echo

_MIDI = (".mid", ".midi", ".rmi", ".kar")
_SCORES = (".mxl", ".musicxml", ".xml")


def read_song(path: Path, sustain_pedal: bool = True) -> Song:
    if path.suffix.lower() in _SCORES:
        return scores.read_song(path)
    return smf.read_song(path.read_bytes(), sustain_pedal)


def read_notes(path: Path, sustain_pedal: bool = True) -> list[Note]:
    return read_song(path, sustain_pedal).notes


def _official_split(reader: Reader, files: dict[str, Path]) -> dict[str, dict[str, str | None]]:
    """MAESTRO's split: a CSV file beside the music, with `midi_filename` and `split`."""
    by_table: dict[str, dict[str, str | None]] = {}
    for name, path in with_suffix(files, ".csv").items():
        table = open_file(reader, name, path, ["midi_filename"])
        file, split = (find(column, table.columns) for column in ("midi_filename", "split"))
        if file and split:
            folder, by_table[name] = name.removesuffix(name.rpartition("/")[2]), {}
            for line, row in table.records():
                if isinstance(row, BadFile):
                    raise DataError(f"{path}, line {line}: {row}. Mend that row.")
                by_table[name][folder + row[file].strip()] = split_named(row[split])
    return by_table


class NotesReader(Reader):
    """What `midi` and `piano_roll` share: a file is a sample, with the `tokens` of its notes."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._tokenizer = tokens.new_tokenizer()
        self._counts = {"notes": 0, "notes_outside_range": 0, "notes_shortened": 0}

    def info(self, has_melody: bool) -> dict[str, Any]:
        grid = {"steps_per_beat": parts.STEPS_PER_BEAT} if has_melody else {}
        return {"counts": self._counts, **tokens.describe(self._tokenizer), **grid}

    def tokenize(self, notes: list[Note]) -> Sample:
        playable = [note for note in notes if note.pitch in PIANO_KEYS]
        if not playable:
            raise BadFile("has no notes" + (" in the piano's range" if notes else ", drums aside"))
        ids = np.array(tokens.encode(self._tokenizer, playable), np.int16)
        shortened = sum(note.duration > tokens.LONGEST_NOTE_S for note in playable)
        return {"tokens": ids, "counts": (len(playable), len(notes) - len(playable), shortened)}

    def counted(self, items: Iterable[Item | Rejected]) -> Iterator[Item | Rejected]:
        """Move the counts from the samples, which worker processes made, to `info`."""
        counts = self._counts
        for item in items:
            if isinstance(item, Item):
                for what, count in zip(counts, item.fields.pop("counts"), strict=True):
                    counts[what] += count
                item = replace(item, length=len(item.fields["tokens"]))
            yield item
        echo(", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in counts.items()))

    def describe_training(self, train: ShardDataset) -> dict[str, Any]:
        return {"training_tokens": int(train.index["length"].sum())}

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        def row(sample: Sample) -> dict[str, Any]:
            start = " ".join(info["vocabulary"][token] for token in sample["tokens"][1:9])
            return {"file": sample["source"], "tokens": len(sample["tokens"]), "start": start}

        return Panel(rows=[row(sample) for sample in samples])


class MidiReader(NotesReader):
    dataset: Midi

    def open_bundled(self) -> Source:
        from music21 import corpus

        works = sorted(map(Path, corpus.getComposer("bach")))
        return self.open_files({w.name: w for w in works if re.fullmatch(r"bwv.*\.mxl", w.name)})

    def open_files(self, files: dict[str, Path]) -> Source:
        tables, pieces = _official_split(self, files), with_suffix(files, *_MIDI, *_SCORES)
        official = {name: split for table in tables.values() for name, split in table.items()}
        items = self.counted(one_sample_each(self, pieces, self._read, official))
        info = self.info(has_melody=self.dataset.melody is not None)
        return Source(items, len(pieces), info, [*pieces, *tables])

    def _read(self, name: str, path: Path) -> Sample:
        song = read_song(path, self.dataset.sustain_pedal)
        sample = self.tokenize(song.notes)
        if self.dataset.melody is None:
            return sample
        track, others = parts.split_melody(song, self.dataset.melody)
        grid = parts.Grid.fitted(song, song.notes)
        melody, accompaniment = grid.part(track.notes), grid.part(others)
        if not len(melody):
            raise BadFile("has no melody notes in the piano's range")
        if not len(accompaniment):
            hint = "" if self.dataset.melody == parts.HIGHEST else "; for one part, melody: highest"
            raise BadFile(f"has a melody and no accompaniment{hint}")
        return sample | parts.fields_of(melody, accompaniment, grid)
