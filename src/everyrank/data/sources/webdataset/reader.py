"""Reads `kind: webdataset`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.zstd import TAR_SUFFIXES, CompressedTar
from everyrank.data.sources.base import Item, Reader, Rejected, Source, by_content
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.previews import images_in
from everyrank.data.sources.records.files import splits_of
from everyrank.data.sources.webdataset.samples import Members, grouped, sample_of
from everyrank.data.sources.webdataset.settings import WebDataset
from everyrank.utils.errors import BadFile, ShardError, bullets
from everyrank.utils.panels import Panel


class WebDatasetReader(Reader):
    dataset: WebDataset
    unpacks_archives = False

    def open_files(self, files: dict[str, Path]) -> Source:
        tars = with_suffix(files, *TAR_SUFFIXES)
        items = self.map(lambda entry: self._item(*entry), self._entries(tars), batch=32)
        return Source(items, files_read=tars)

    def _entries(self, tars: dict[str, Path]) -> Iterator[tuple[str, Members, str | None]]:
        damaged = []
        for name, split in splits_of(self, tars).items():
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
