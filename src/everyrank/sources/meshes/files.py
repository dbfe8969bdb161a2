"""Mesh files, one sample each."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from everyrank.errors import BadFile
from everyrank.shards.codec import Sample
from everyrank.sources.base import Source, one_sample_each
from everyrank.sources.listing import with_suffix
from everyrank.sources.meshes.validation import mesh_sample
from everyrank.study.datasets import Meshes
from everyrank.text import read_text

_READ = (".obj", ".ply", ".off", ".stl", ".glb")
_NOT_READ = (".fbx", ".gltf", ".dae", ".3ds", ".3mf", ".usdz")


def _obj_geometry(path: Path) -> bytes:
    """Keep positions and faces. trimesh would split the vertices at every texture seam."""
    kept, vertices = [], 0
    for line in read_text(path).replace("\\\n", " ").split("\n"):
        keyword, *values = line.partition("#")[0].split() or [""]
        if keyword in ("v", "f") and len(values) < 3:
            raise BadFile(f"has an incomplete line: {line.strip()[:40]}")
        if keyword == "v":
            vertices += 1
            kept.append("v " + " ".join(values[:3]))
        elif keyword == "f":
            corners = [int(value.partition("/")[0]) for value in values]
            first, *rest = [corner + vertices + 1 if corner < 0 else corner for corner in corners]
            kept += [f"f {first} {a} {b}" for a, b in zip(rest, rest[1:], strict=False)]
    return "\n".join(kept).encode()


def _geometry(path: Path) -> tuple[np.ndarray, np.ndarray]:
    kind = path.suffix.lower()
    if kind in _NOT_READ:
        raise BadFile(f"{kind} is not read; export it as one of {', '.join(_READ)}")
    if kind == ".obj":
        content = _obj_geometry(path)
    else:
        content = read_text(path).encode() if kind == ".off" else path.read_bytes()
    # From memory, so that a file cannot make trimesh open others.
    scene = trimesh.load_scene(
        io.BytesIO(content),
        file_type=kind[1:],
        process=False,
        skip_materials=True,
        maintain_order=True,
    )
    vertices, faces, count = [], [], 0
    for node in sorted(scene.graph.nodes_geometry, key=lambda node: str(scene.graph[node][1])):
        transform, name = scene.graph[node]
        part: Any = scene.geometry[name]
        if isinstance(part, trimesh.Trimesh) and len(part.faces):
            vertices.append(trimesh.transform_points(part.vertices, transform))
            mirrored = np.linalg.det(transform[:3, :3]) < 0
            faces.append((part.faces[:, ::-1] if mirrored else part.faces) + count)
            count += len(part.vertices)
    if not faces:
        raise BadFile("has no faces")
    return np.concatenate(vertices), np.concatenate(faces)


def open_mesh_files(dataset: Meshes, files: dict[str, Path]) -> Source:
    captions = {name.lower(): path for name, path in with_suffix(files, ".txt").items()}

    def read(name: str, path: Path) -> Sample:
        stems = (name.lower(), name.lower().rpartition(".")[0])
        found = [captions[f"{stem}.txt"] for stem in stems if f"{stem}.txt" in captions]
        return mesh_sample(*_geometry(path), read_text(found[0]).strip() if found else "")

    meshes = with_suffix(files, *_READ, *_NOT_READ)
    return Source(one_sample_each(meshes, read, dataset.limits), len(meshes))
