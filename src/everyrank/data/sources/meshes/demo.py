"""`demo-meshes`: simple solids that spin and pulse."""

from collections.abc import Iterator

import numpy as np
from trimesh import creation, transformations

from everyrank.core.order import derive_seed
from everyrank.data.sources.base import Item
from everyrank.data.sources.meshes.validation import mesh_sample

COUNT = 200
_FRAMES = 8


def animated_meshes() -> Iterator[Item]:
    solids = {
        "sphere": creation.icosphere(subdivisions=1),
        "box": creation.box(),
        "cylinder": creation.cylinder(0.5, 1.5, sections=12),
        "cone": creation.cone(0.7, 1.5, sections=12),
    }
    for number in range(COUNT):
        name = list(solids)[number % len(solids)]
        random = np.random.RandomState(derive_seed("demo-meshes", number) % 2**32)
        rest = solids[name].vertices * random.uniform(0.8, 1.2, 3)
        axis, pulse = random.normal(size=3), random.uniform(0, 0.2)
        frames = [
            rest @ transformations.rotation_matrix(turn, axis)[:3, :3] * (1 + pulse * np.sin(turn))
            for turn in np.linspace(0, 2 * np.pi, _FRAMES, endpoint=False)
        ]
        yield Item(mesh_sample(np.stack(frames), solids[name].faces, f"a spinning {name}"))
