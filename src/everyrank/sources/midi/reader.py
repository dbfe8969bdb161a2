"""Reads `kind: midi`."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.errors import BadFile
from everyrank.panels import Panel
from everyrank.progress import say
from everyrank.shards.codec import Sample
from everyrank.shards.reader import ShardDataset
from everyrank.sources.base import Item, Reader, Rejected, Source, one_sample_each
from everyrank.sources.listing import with_suffix
from everyrank.sources.midi import scores, smf, tokens
from everyrank.sources.midi.settings import Midi
from everyrank.sources.own_splits import split_named
from everyrank.text import Texts

_MIDI = (".mid", ".midi", ".rmi", ".kar")
_SCORES = (".mxl", ".musicxml", ".xml")


def read_notes(path: Path, sustain_pedal: bool = True) -> list[smf.Note]:
    if path.suffix.lower() in _SCORES:
        return scores.read_notes(path)
    return smf.read_notes(path.read_bytes(), sustain_pedal)


def _official_split(files: dict[str, Path], texts: Texts) -> dict[str, str | None]:
    """MAESTRO's split: a CSV file beside the music, with `midi_filename` and `split`."""
    splits: dict[str, str | None] = {}
    for name, path in with_suffix(files, ".csv").items():
        with texts.open(path) as file:
            table = csv.DictReader(file)
            if {"midi_filename", "split"} <= set(table.fieldnames or ()):
                folder = name.removesuffix(name.rpartition("/")[2])
                splits |= {
                    folder + row["midi_filename"]: split_named(row["split"] or "") for row in table
                }
    return splits


class MidiReader(Reader):
    dataset: Midi

    def open_bundled(self) -> Source:
        from music21 import corpus

        works = sorted(map(Path, corpus.getComposer("bach")))
        return self.open_files({w.name: w for w in works if re.fullmatch(r"bwv.*\.mxl", w.name)})

    def open_files(self, files: dict[str, Path]) -> Source:
        tokenizer, official = tokens.new_tokenizer(), _official_split(files, self.texts)
        counts = {"notes": 0, "notes_outside_range": 0, "notes_shortened": 0}

        def read(name: str, path: Path) -> Sample:
            notes = read_notes(path, self.dataset.sustain_pedal)
            playable = [note for note in notes if note.pitch in tokens.PIANO_KEYS]
            if not playable:
                raise BadFile(
                    "has no notes" + (" in the piano's range" if notes else ", drums aside")
                )
            ids = np.array(tokens.encode(tokenizer, playable), np.int16)
            counts["notes"] += len(playable)
            counts["notes_outside_range"] += len(notes) - len(playable)
            counts["notes_shortened"] += sum(n.duration > tokens.LONGEST_NOTE_S for n in playable)
            return {"tokens": ids}

        def items() -> Iterator[Item | Rejected]:
            for item in one_sample_each(pieces, read, self.dataset.limits, official):
                if isinstance(item, Item):
                    item = replace(item, length=len(item.fields["tokens"]))
                yield item
            say(", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in counts.items()))

        pieces = with_suffix(files, *_MIDI, *_SCORES)
        return Source(items(), len(pieces), {"counts": counts, **tokens.describe(tokenizer)})

    def describe_training(self, train: ShardDataset) -> dict[str, Any]:
        return {"training_tokens": int(train.index["length"].sum())}

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        def row(sample: Sample) -> dict[str, Any]:
            start = " ".join(info["vocabulary"][token] for token in sample["tokens"][1:9])
            return {"file": sample["source"], "tokens": len(sample["tokens"]), "start": start}

        return Panel(rows=[row(sample) for sample in samples])
