"""Mesh files, one sample each."""

import io
import mmap
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.base import Reader, Source, one_sample_each
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.meshes.gltf import check_geometry
from everyrank.data.sources.meshes.pickled import mesh_of
from everyrank.data.sources.meshes.polygons import Geometry, read_obj, read_off, read_ply
from everyrank.data.sources.meshes.validation import mesh_sample
from everyrank.utils.errors import BadFile

_PICKLES = (".bin", ".pkl", ".pickle")
_NOT_READ = (".fbx", ".gltf", ".dae", ".3ds", ".3mf", ".usdz")


def _read_scene(path: Path) -> Geometry:
    """Join a scene's parts, each in its place and its rest pose."""
    # From memory, so that a file cannot make trimesh open others.
    content, kind = io.BytesIO(path.read_bytes()), path.suffix.lower()[1:]
    if kind == "glb":
        check_geometry(content.getvalue())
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


def _is_a_pickled_mesh(path: Path) -> bool:
    """Beside other meshes, a .bin file may as well be the buffer of a glTF file."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data[:1] == pickle.PROTO and data.find(b"vertices") >= 0


def open_mesh_files(reader: Reader, files: dict[str, Path]) -> Source:
    texts, limits = reader.texts, reader.dataset.limits
    readers: dict[str, Callable[[Path], Geometry]] = {
        ".obj": partial(read_obj, texts=texts),
        ".ply": read_ply,
        ".off": partial(read_off, texts=texts),
        ".stl": _read_scene,
        ".glb": _read_scene,
    }
    meshes, pickles = with_suffix(files, *readers, *_NOT_READ), with_suffix(files, *_PICKLES)
    if meshes:
        pickles = {name: path for name, path in pickles.items() if _is_a_pickled_mesh(path)}
    meshes = dict(sorted((meshes | pickles).items()))
    notes = {name.lower(): name for name in with_suffix(files, ".txt")}
    captions = {
        name: notes[f"{stem}.txt"]
        for name in meshes
        for stem in (name.lower().rpartition(".")[0], name.lower())
        if f"{stem}.txt" in notes
    }

    def read(name: str, path: Path) -> Sample:
        caption = texts.read(files[captions[name]]).strip() if name in captions else ""
        if name in pickles:
            sample = mesh_of(path.read_bytes(), limits.member_bytes)
            return sample | {"caption": sample["caption"] or caption}
        if (kind := path.suffix.lower()) not in readers:
            raise BadFile(f"{kind} is not read; export it as one of {', '.join(readers)}")
        return mesh_sample(*readers[kind](path), caption)

    items = one_sample_each(reader, meshes, read)
    return Source(items, len(meshes), files_read=[*meshes, *captions.values()])
