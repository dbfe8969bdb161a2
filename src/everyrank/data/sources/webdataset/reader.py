"""Reads `kind: webdataset`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.zstd import TAR_SUFFIXES, CompressedTar
from everyrank.data.sources.base import Item, Reader, Rejected, Source, by_content
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.named_splits import splits_of_files
from everyrank.data.sources.previews import images_in
from everyrank.data.sources.webdataset.samples import Members, grouped, sample_of
from everyrank.data.sources.webdataset.settings import WebDataset
from everyrank.utils.errors import BadFile, ShardError, bullets
from everyrank.utils.panels import Panel

_NUMBERED = re.compile(r"(.*?)(\d+)((?:-of-\d+)?\.t[a-z.2]+)", re.IGNORECASE)


def _gaps(names: Iterable[str]) -> list[str]:
    """Return the first missing name of each gap in a series such as shard-000, shard-002."""
    series: dict[tuple[str, int, str], set[int]] = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[match[1], len(match[2]), match[3]].add(int(match[2]))
    return [
        f"{start}{number + 1:0{digits}}{end}"
        for (start, digits, end), numbers in series.items()
        for number in sorted(numbers)[:-1]
        if number + 1 not in numbers
    ]


class WebDatasetReader(Reader):
    dataset: WebDataset
    unpacks_archives = False

    def open_files(self, files: dict[str, Path]) -> Source:
        tars = with_suffix(files, *TAR_SUFFIXES)
        if gaps := _gaps(tars):
            self.warnings.append(f"the numbering of the tars has gaps, at {abridged(gaps)}.")
        items = self.map(lambda entry: self._item(*entry), self._entries(tars), batch=32)
        return Source(items, files_read=tars)

    def _entries(self, tars: dict[str, Path]) -> Iterator[tuple[str, Members, str | None]]:
        damaged = []
        for name, split in splits_of_files(tars).items():
            try:
                for key, members in grouped(CompressedTar(tars[name], self.dataset.limits)):
                    yield f"{name}:{key}", members, split
            except ShardError as error:
                damaged.append(f"{tars[name]}: {error}")
        if damaged:
            # Not a matter for on_bad_file: nobody can say how many samples a damaged tar has lost.
            raise ShardError(f"damaged shards:{bullets(damaged)}\nRestore them from a copy.")

    def _item(self, name: str, members: Members, split: str | None = None) -> Item | Rejected:
        try:
            return by_content(sample_of(members, self.dataset), split, name)
        except BadFile as error:
            return Rejected.of(name, error)

    def read_shard(self, name: str, archive: CompressedTar) -> Iterator[Item | Rejected]:
        return (self._item(f"{name}:{key}", members) for key, members in grouped(archive))

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        return replace(super().preview(samples, info), pictures=list(images_in(samples)))
