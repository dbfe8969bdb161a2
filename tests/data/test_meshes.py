"""Mesh files, and pickles that must not run code."""

import io
import json
import os
import pickle

import numpy as np
import pytest
import torch
import trimesh
from helpers import SHARED, in_source_order, mesh, messages_in, needs_shared, shard, tar_of, zstd

from everyrank.data.sources.meshes import triangles, unpickle
from everyrank.utils.errors import BadFile, DataError

LARGEST = 2**20


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def through_pickle(value, protocol=4):
    return unpickle.as_array(unpickle.load(pickle.dumps(value, protocol)), LARGEST)


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_and_tensors_of_every_layout_load(protocol):
    cube = np.arange(24.0).reshape(2, 4, 3)
    arrays = [cube, cube.T, cube.transpose(1, 0, 2), cube[:, ::2], cube.astype(">f4"), cube > 5]
    for array in [*arrays, cube.astype(np.int16), np.float32(2), cube.tolist(), list(cube)]:
        np.testing.assert_array_equal(through_pickle(array, protocol), array)
    tensor = torch.tensor(cube)
    for value in (
        tensor,
        tensor[1:, 1:].mT,
        tensor.long(),
        tensor.bfloat16(),
        torch.nn.Parameter(tensor),
    ):
        np.testing.assert_array_equal(through_pickle(value, protocol), value.detach().double())


def test_numpy_1_names_are_admitted():
    data = pickle.dumps(np.arange(3), 2).replace(b"numpy._core", b"numpy.core")
    assert b"numpy.core.multiarray" in data
    assert unpickle.as_array(unpickle.load(data), LARGEST).tolist() == [0, 1, 2]


def test_a_tensor_saved_from_a_gpu_loads_onto_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    data = pickle.dumps(torch.ones(2))
    assert b"cuda:3" in data
    assert unpickle.as_array(unpickle.load(data), LARGEST).tolist() == [1, 1]


def test_code_is_refused_by_name_also_when_nested_in_a_tensor(tmp_path):
    payload = Calls(os.mkdir, str(tmp_path / "ran"))
    saved = io.BytesIO()
    torch.save(payload, saved, _use_new_zipfile_serialization=False)
    for inner in (pickle.dumps(payload, 2), saved.getvalue()):
        with pytest.raises(BadFile, match=r"nested pickle.*posix\.mkdir"):
            unpickle.load(pickle.dumps(Calls(torch.storage._load_from_bytes, inner)))
    with pytest.raises(BadFile, match=r"refers to posix\.mkdir"):
        unpickle.load(pickle.dumps({"vertices": payload}))
    assert not (tmp_path / "ran").exists()


def test_object_arrays_and_expanding_tensors_are_refused():
    with pytest.raises(BadFile, match="type O8"):
        through_pickle(np.array([1, None]))
    with pytest.raises(BadFile, match="expands"):
        through_pickle(torch.zeros(1, 3).expand(10**9, 3))


def test_members_that_are_no_meshes_are_rejected_with_reasons(tmp_path):
    good = mesh()
    content = {
        "animated": good | {"vertices": torch.rand(4, 20, 3), "caption": np.str_("猫")},
        "quads": {"vertices": good["vertices"], "faces": [[0, 1, 2, 3]]},
        "flat": good | {"vertices": np.zeros((20, 2))},
        "nan": good | {"vertices": good["vertices"] * np.nan},
        "outside": good | {"faces": good["faces"] + 20},
        "list": [1, 2],
    }
    members = {name: pickle.dumps(value) for name, value in content.items()} | {
        "junk": b"\x80\x04x"
    }
    (tmp_path / "s").mkdir()
    (tmp_path / "s/shard_0.tar.zst").write_bytes(zstd(tar_of(members)))
    record, splits = shard(
        tmp_path, kind="meshes", source=tmp_path / "s", repack=True, on_bad_file="skip"
    )
    animated, quads = in_source_order(splits)
    assert (animated["vertices"].shape, animated["caption"]) == ((4, 20, 3), "猫")
    assert quads["faces"].tolist() == [[0, 1, 2], [0, 2, 3]]
    reasons = ["not V x 3", "not finite", "outside", "not a dict", "not a readable pickle"]
    for entry, reason in zip(record["rejected"], reasons, strict=True):
        assert reason in entry["reason"]


def test_each_file_format_gives_the_same_surface(tmp_path):
    box, source = trimesh.creation.box((1, 2, 3)), tmp_path / "my meshes"
    source.mkdir()
    for kind in ("obj", "ply", "off", "stl", "glb"):
        box.export(source / f"box.v2.{kind.upper()}", file_type=kind)
    box.export(source / "text.stl", file_type="stl_ascii")
    box.export(source / "text.ply", encoding="ascii")
    (source / "box.v2.txt").write_bytes("a café box\r\n".encode("utf-8-sig"))
    samples = in_source_order(shard(tmp_path, kind="meshes", source=source)[1])
    assert [sample["caption"] for sample in samples] == ["a café box"] * 5 + [""] * 2
    for sample in samples:
        np.testing.assert_allclose(sample["vertices"][sample["faces"]], box.triangles)


SQUARE_AND_ROOF = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n.5 2 0\n"


def test_polygons_are_triangulated_and_missing_textures_ignored(tmp_path):
    points = "".join(f"v {line}\r\n" for line in SQUARE_AND_ROOF.splitlines())
    faces = "4 0 1 2 3\n3 3 2 4\n5 0 1 2 4 3\n"
    header = "element vertex 5\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    files = {
        "a.obj": f"\ufeffmtllib gone.mtl\n{points}vt 0 0\nusemtl x\nf 1/1 2/1 3/1 4/1\n"
        "f -2 -3 -1\nf 1 2 3 5 4 # house\n",
        "b.off": f"OFF\n5 3 0\n{SQUARE_AND_ROOF}{faces}",
        "c.ply": f"ply\nformat ascii 1.0\ncomment TextureFile gone.png\n{header}element face 3\n"
        f"property list uchar int vertex_indices\nend_header\n{SQUARE_AND_ROOF}{faces}",
    }
    (tmp_path / "s").mkdir()
    for name, text in files.items():
        (tmp_path / "s" / name).write_bytes(text.encode())
    binary = (
        files["c.ply"].partition(SQUARE_AND_ROOF)[0].replace("ascii", "binary_big_endian").encode()
    )
    binary += np.array(SQUARE_AND_ROOF.split(), ">f4").tobytes()
    for count, *corners in (map(int, line.split()) for line in faces.splitlines()):
        binary += bytes([count]) + np.array(corners, ">i4").tobytes()
    (tmp_path / "s/d.ply").write_bytes(binary)
    samples = in_source_order(shard(tmp_path, kind="meshes", source=tmp_path / "s")[1])
    assert [(len(s["vertices"]), len(s["faces"])) for s in samples] == [(5, 6)] * 4
    assert [trimesh.Trimesh(s["vertices"], s["faces"]).area for s in samples] == [3] * 4


def test_cut_and_unsupported_mesh_files_are_rejected(tmp_path):
    sphere, source = trimesh.creation.icosphere(1), tmp_path / "s"
    source.mkdir()
    sphere.export(source / "good.obj")
    exports = {kind: sphere.export(file_type=kind) for kind in ("ply", "stl", "glb", "off")}
    exports["text.ply"] = sphere.export(file_type="ply", encoding="ascii")
    exports["text.stl"] = sphere.export(file_type="stl_ascii")
    for kind, data in exports.items():
        data = data.encode() if isinstance(data, str) else data
        (source / f"cut.{kind}").write_bytes(
            data[: data.rfind(b"\n", 0, -100) + 1 or -100][: len(data) - 100]
        )
    (source / "other.fbx").write_bytes(b"x")
    record, _ = shard(tmp_path, kind="meshes", source=source, on_bad_file="skip")
    assert {r["file"] for r in record["rejected"]} == {f"cut.{k}" for k in exports} | {"other.fbx"}


@needs_shared
def test_all_real_meshes_go_through(tmp_path):
    record, splits = shard(tmp_path, kind="meshes", source=SHARED / "meshes")
    assert (record["found"], record["rejected"]) == (26, [])
    for sample in in_source_order(splits):
        path = SHARED / "meshes" / sample["source"]
        if path.suffix == ".obj":
            lines = [line.split() for line in path.read_text().splitlines() if line.strip()]
            assert len(sample["vertices"]) == sum(line[0] == "v" for line in lines)
            assert len(sample["faces"]) == sum(len(line) - 3 for line in lines if line[0] == "f")
        else:
            whole = trimesh.load_scene(path, process=False).to_mesh()
            assert len(sample["faces"]) == len(whole.faces)
            np.testing.assert_allclose(sample["vertices"].max(0), whole.bounds[1], atol=1e-5)


def one_file(folder, name, data):
    (folder / name).write_bytes(data)
    return shard(folder, kind="meshes", source=folder / name)[1]["train"][0]


@pytest.mark.parametrize("seed", range(30))
def test_triangles_cover_a_polygon_of_any_shape_and_tilt(seed):
    dice = np.random.RandomState(seed)
    count = dice.randint(4, 25)
    turns, radii = (np.arange(count) + dice.rand(count) / 2) * 2 * np.pi / count, dice.rand(count)
    x, y = radii * np.cos(turns), radii * np.sin(turns)
    shoelace = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    points = np.stack([x, y, 0 * x], 1) @ np.linalg.qr(dice.normal(size=(3, 3)))[0]
    faces = triangles.of_polygons(points, [list(range(count))])
    surface = trimesh.Trimesh(points, faces, process=False)
    assert (len(faces), surface.area) == (count - 2, pytest.approx(shoelace))


def test_concave_faces_in_files_and_in_pickles(tmp_path):
    outline = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]
    text = "".join(f"v {x} {y} 0\n" for x, y in outline) + "f 1 2 3 4 5 6 7 8\n"
    content = {"vertices": np.array([(x, 0, y) for x, y in outline]), "faces": [list(range(8))]}
    for name, data in {"u.obj": text.encode(), "u.bin": pickle.dumps(content)}.items():
        sample = one_file(tmp_path, name, data)
        assert trimesh.Trimesh(sample["vertices"], sample["faces"]).area == 7


def test_surplus_values_in_a_ply_file_shift_nothing(tmp_path):
    header = "ply\nformat ascii 1.0\nelement vertex 5\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    header += "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
    text = header + SQUARE_AND_ROOF.replace("\n", " 255\n") + "3 0 1 2 0\n3 0 2 3 0\n"
    assert one_file(tmp_path, "a.ply", text.encode())["faces"].tolist() == [[0, 1, 2], [0, 2, 3]]
    undeclared = (header + SQUARE_AND_ROOF + "3 0 1 2\n" * 3).encode()
    for data in (undeclared, trimesh.creation.box().export(file_type="ply") + b"\3\1"):
        with pytest.raises(DataError, match="more values than its header declares"):
            one_file(tmp_path, "a.ply", data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(extensionsRequired=["KHR_draco_mesh_compression"]), "KHR_draco"),
        (lambda s: s.update(extensionsRequired=["EXT_meshopt_compression"]), "meshopt"),
        (lambda s: s["accessors"][1].pop("bufferView"), "compressed"),
        (lambda s: s["meshes"][0]["primitives"][0].update(mode=6), "triangle fans"),
    ],
)
def test_geometry_that_trimesh_would_lose_is_refused(tmp_path, change, message):
    data = trimesh.creation.box().export(file_type="glb")
    end = 20 + int.from_bytes(data[12:16], "little")
    change(scene := json.loads(data[20:end]))
    text = json.dumps(scene).encode()
    changed = data[:12] + len(text).to_bytes(4, "little") + b"JSON" + text + data[end:]
    with pytest.raises(DataError, match=message):
        one_file(tmp_path, "a.glb", changed)


def test_loose_pickles_are_read_without_running_code(tmp_path):
    source = tmp_path / "s"
    source.mkdir()
    (source / "a.bin").write_bytes(pickle.dumps(mesh() | {"vertices": torch.rand(4, 20, 3)}))
    (source / "b.bin").write_bytes(pickle.dumps({"vertices": Calls(os.mkdir, f"{tmp_path}/ran")}))
    record, splits = shard(tmp_path, kind="meshes", source=source, on_bad_file="skip")
    (sample,) = splits["train"]
    assert (sample["vertices"].shape, sample["caption"]) == ((4, 20, 3), "mesh 0")
    assert "refers to posix.mkdir" in record["rejected"][0]["reason"]
    assert not (tmp_path / "ran").exists()
    trimesh.creation.box().export(source / "box.obj")
    (source / "buffer.bin").write_bytes(bytes(99))
    record, _ = shard(tmp_path, kind="meshes", source=source, on_bad_file="skip")
    assert (record["found"], messages_in(record)[0][-20:]) == (3, "1 .bin (buffer.bin).")
