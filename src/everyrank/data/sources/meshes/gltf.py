"""Refuses the GLB files that trimesh would read as other geometry, without a word."""

import json

from everyrank.utils.errors import BadFile

_TRIANGLE_FAN = 6
_FIX = "export it again without compression"


def check_geometry(data: bytes) -> None:
    scene = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")])
    for extension in scene.get("extensionsRequired", []):
        if "draco" in extension or "meshopt" in extension:
            raise BadFile(f"is compressed with {extension}; {_FIX}")
    for primitive in (p for mesh in scene.get("meshes", []) for p in mesh["primitives"]):
        if primitive.get("mode") == _TRIANGLE_FAN:
            raise BadFile("has triangle fans, which are not read; export it with triangles")
        for place in (primitive["attributes"].get("POSITION"), primitive.get("indices")):
            accessor = {"bufferView": 0} if place is None else scene["accessors"][place]
            if "bufferView" not in accessor or "sparse" in accessor or accessor.get("normalized"):
                raise BadFile(f"has compressed (Draco), sparse or quantised geometry; {_FIX}")
