"""Mesh files, one sample each."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from everyrank.errors import BadFile
from everyrank.shards.codec import Sample
from everyrank.sources.base import Source, one_sample_each
from everyrank.sources.listing import with_suffix
from everyrank.sources.meshes.polygons import Geometry, read_obj, read_off, read_ply
from everyrank.sources.meshes.settings import Meshes
from everyrank.sources.meshes.validation import mesh_sample
from everyrank.text import Texts

_NOT_READ = (".fbx", ".gltf", ".dae", ".3ds", ".3mf", ".usdz")


def _read_scene(path: Path) -> Geometry:
    """Join a scene's parts, each in its place and its rest pose."""
    # From memory, so that a file cannot make trimesh open others.
    content, kind = io.BytesIO(path.read_bytes()), path.suffix.lower()[1:]
    scene = trimesh.load_scene(content, file_type=kind, process=False, skip_materials=True)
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


def open_mesh_files(dataset: Meshes, files: dict[str, Path], texts: Texts) -> Source:
    readers: dict[str, Callable[[Path], Geometry]] = {
        ".obj": partial(read_obj, texts=texts),
        ".ply": read_ply,
        ".off": partial(read_off, texts=texts),
        ".stl": _read_scene,
        ".glb": _read_scene,
    }
    captions = {name.lower(): path for name, path in with_suffix(files, ".txt").items()}

    def read(name: str, path: Path) -> Sample:
        if (kind := path.suffix.lower()) not in readers:
            raise BadFile(f"{kind} is not read; export it as one of {', '.join(readers)}")
        stems = (name.lower(), name.lower().rpartition(".")[0])
        found = [captions[f"{stem}.txt"] for stem in stems if f"{stem}.txt" in captions]
        return mesh_sample(*readers[kind](path), texts.read(found[0]).strip() if found else "")

    meshes = with_suffix(files, *readers, *_NOT_READ)
    return Source(one_sample_each(meshes, read, dataset.limits), len(meshes))
