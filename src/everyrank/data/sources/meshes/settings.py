"""The keys and the built-in sources of `kind: meshes`."""

from pathlib import Path

from everyrank.data.sources.listing import existing_shards
from everyrank.data.sources.settings import GITHUB, Bundled, DatasetKind, Download

_KENNEY_MODELS = (
    "building-garage building-small-a building-small-b building-small-c building-small-d "
    "grass-trees-tall grass-trees grass pavement-fountain pavement road-corner "
    "road-intersection road-split road-straight-lightposts road-straight"
)


_BUILT_IN: dict[str, Bundled | Download] = {
    "demo-meshes": Bundled(),
    "kenney-meshes": Download(
        "CC0 1.0; Kenney",
        (
            f"{GITHUB}/KenneyNL/Starter-Kit-City-Builder/48458e6f343d6369ac015c77476eb262b964df2b"
            "/models/",
        ),
        {f"{name}.glb": None for name in _KENNEY_MODELS.split()},
        sha256_of_all="51839a92aa3caaad4a89a0a4262134ba8d2ae14ffd1dc235d27b6de59969d7c1",
    ),
}


class Meshes(DatasetKind):
    """`kind: meshes`: mesh files, or pickled meshes, loose or in existing shards."""

    implementation = "everyrank.data.sources.meshes.reader:MeshesReader"
    built_in = _BUILT_IN

    repack: bool = False
    """Convert existing shards to everyrank's format, which training needs."""

    def existing_shards(self) -> dict[str, Path]:
        return existing_shards(self.origin)

    @property
    def is_read_in_place(self) -> bool:
        return not self.repack and bool(self.existing_shards())
