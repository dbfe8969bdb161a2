"""Reads `kind: midi`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.base import Item, Reader, Rejected, Source, one_sample_each
from everyrank.data.sources.delimited import Delimited
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.midi import scores, smf, tokens
from everyrank.data.sources.midi.settings import Midi
from everyrank.data.sources.named_splits import split_named
from everyrank.utils.errors import BadFile
from everyrank.utils.panels import Panel
from everyrank.utils.progress import echo
from everyrank.utils.text import Texts

_MIDI = (".mid", ".midi", ".rmi", ".kar")
_SCORES = (".mxl", ".musicxml", ".xml")


def read_notes(path: Path, sustain_pedal: bool = True) -> list[smf.Note]:
    if path.suffix.lower() in _SCORES:
        return scores.read_notes(path)
    return smf.read_notes(path.read_bytes(), sustain_pedal)


def _official_split(files: dict[str, Path], texts: Texts) -> dict[str, dict[str, str | None]]:
    """MAESTRO's split: a CSV file beside the music, with `midi_filename` and `split`."""
    by_table = {}
    for name, path in with_suffix(files, ".csv").items():
        table = Delimited(path, texts)
        delimiter = table.likeliest_delimiter()
        line, header = next(iter(table.first_rows(delimiter)), (0, []))
        if {"midi_filename", "split"} <= set(header):
            folder = name.removesuffix(name.rpartition("/")[2])
            rows = (dict(zip(header, row, strict=False)) for _, row in table.rows(delimiter, line))
            by_table[name] = {
                folder + row.get("midi_filename", ""): split_named(row.get("split", ""))
                for row in rows
            }
    return by_table


class MidiReader(Reader):
    dataset: Midi

    def open_bundled(self) -> Source:
        from music21 import corpus

        works = sorted(map(Path, corpus.getComposer("bach")))
        return self.open_files({w.name: w for w in works if re.fullmatch(r"bwv.*\.mxl", w.name)})

    def open_files(self, files: dict[str, Path]) -> Source:
        tokenizer, tables = tokens.new_tokenizer(), _official_split(files, self.texts)
        official = {name: split for table in tables.values() for name, split in table.items()}
        counts = {"notes": 0, "notes_outside_range": 0, "notes_shortened": 0}

        def read(name: str, path: Path) -> Sample:
            notes = read_notes(path, self.dataset.sustain_pedal)
            playable = [note for note in notes if note.pitch in tokens.PIANO_KEYS]
            if not playable:
                raise BadFile(
                    "has no notes" + (" in the piano's range" if notes else ", drums aside")
                )
            ids = np.array(tokens.encode(tokenizer, playable), np.int16)
            shortened = sum(note.duration > tokens.LONGEST_NOTE_S for note in playable)
            return {"tokens": ids, "counts": (len(playable), len(notes) - len(playable), shortened)}

        def items() -> Iterator[Item | Rejected]:
            for item in one_sample_each(self, pieces, read, official):
                if isinstance(item, Item):
                    for what, count in zip(counts, item.fields.pop("counts"), strict=True):
                        counts[what] += count
                    item = replace(item, length=len(item.fields["tokens"]))
                yield item
            echo(", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in counts.items()))

        pieces = with_suffix(files, *_MIDI, *_SCORES)
        info = {"counts": counts, **tokens.describe(tokenizer)}
        return Source(items(), len(pieces), info, [*pieces, *tables])

    def describe_training(self, train: ShardDataset) -> dict[str, Any]:
        return {"training_tokens": int(train.index["length"].sum())}

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        def row(sample: Sample) -> dict[str, Any]:
            start = " ".join(info["vocabulary"][token] for token in sample["tokens"][1:9])
            return {"file": sample["source"], "tokens": len(sample["tokens"]), "start": start}

        return Panel(rows=[row(sample) for sample in samples])
