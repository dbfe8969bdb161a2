"""The keys of `kind: webdataset`."""

from pathlib import Path

from everyrank.data.shards.zstd import TAR_SUFFIXES
from everyrank.data.sources.listing import source_files, with_suffix
from everyrank.data.sources.settings import DatasetKind


class WebDataset(DatasetKind):
    """`kind: webdataset`: tars in which the files of one sample share a name."""

    implementation = "everyrank.data.sources.webdataset.reader:WebDatasetReader"

    keep_bytes: tuple[str, ...] = ()
    """Fields to store as they are and not decoded, such as `jpg`."""
    repack: bool = True
    """Convert the tars to everyrank's format, which training needs; `false` only audits them."""

    def existing_shards(self) -> dict[str, Path]:
        if not isinstance(self.origin, Path):
            return {}
        return with_suffix(source_files(self.origin), *TAR_SUFFIXES)

    @property
    def is_read_in_place(self) -> bool:
        return not self.repack and bool(self.existing_shards())
