"""What counts as a mesh."""

import numpy as np

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.meshes import triangles
from everyrank.utils.errors import BadFile


def mesh_sample(vertices: np.ndarray, faces: np.ndarray, caption: str) -> Sample:
    if vertices.dtype.kind not in "fiu" or vertices.ndim not in (2, 3) or vertices.shape[-1] != 3:
        raise BadFile(f"vertices are {vertices.dtype} {vertices.shape}, not V x 3 or T x V x 3")
    if not vertices.size or not faces.size:
        raise BadFile("has no vertices or no faces")
    if faces.dtype.kind not in "iu" or faces.ndim != 2 or faces.shape[1] < 3:
        raise BadFile(f"faces are {faces.dtype} {faces.shape}, not rows of three or more integers")
    if np.count_nonzero(np.isfinite(vertices)) < vertices.size:
        raise BadFile("has vertices that are not finite")
    # On small arrays, `argmin` and `argmax` are faster than `min` and `max`.
    if faces.item(faces.argmin()) < 0 or faces.item(faces.argmax()) >= vertices.shape[-2]:
        raise BadFile(f"has faces that point outside its {vertices.shape[-2]} vertices")
    if faces.shape[1] > 3:
        first_frame = vertices[0] if vertices.ndim == 3 else vertices
        faces = triangles.of_equal_polygons(first_frame, faces).reshape(-1, 3)
    return {
        "vertices": vertices.astype(np.float32, copy=False),
        "faces": faces.astype(np.int32, copy=False),
        "caption": caption,
    }
