"""Opens `.npz` and `.npy` files without `allow_pickle`, and finds the notes in a roll."""

import io
import json
import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from everyrank.data.sources.causes import abridged
from everyrank.data.sources.meshes import unpickle
from everyrank.data.sources.midi.parts import Part, as_part
from everyrank.data.sources.midi.song import PIANO_KEYS, TempoMap, check_length
from everyrank.utils.errors import BadFile

Roll = NDArray[np.bool_]
LOWEST_PITCH = {len(PIANO_KEYS): PIANO_KEYS[0], 128: 0}
"""By the number of a roll's rows."""
METADATA = "metadata"
PYPIANOROLL = "info.json"
_PLANES = 4
_MOST_BYTES, _MOST_CELLS = 1 << 28, 1 << 25
_LARGEST_NUMBER_BYTES = 64


def entries_of(path: Path, largest: int) -> dict[str, bytes]:
    """Return the `.npy` bytes of each array in the file."""

    def check(size: int) -> None:
        if size > _MOST_BYTES:
            raise BadFile(f"unpacks to {size:,} bytes, too long for one piece; cut it up")
        if size > largest:
            raise BadFile(f"unpacks to {size:,} bytes; if that is right, raise limits.member_mb")

    if path.suffix.lower() == ".npy":
        check(path.stat().st_size)
        with path.open("rb") as file:
            _check_cells(_header(file)[0])
        return {path.stem: path.read_bytes()}
    with zipfile.ZipFile(path) as archive:
        check(sum(member.file_size for member in archive.infolist()))
        for name in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(name) as member:
                _check_cells(_header(member)[0])
        return {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}


def _check_cells(shape: Sequence[int]) -> None:
    if math.prod(shape) > _MOST_CELLS:
        raise BadFile(f"has the shape {tuple(shape)}, too long for one piece; cut it up")


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)


def _array(name: str, data: bytes) -> NDArray[Any]:
    shape, is_fortran, dtype = _header(file := io.BytesIO(data))
    if dtype.kind not in "biuf":
        raise BadFile(f"{name} is an array of {dtype}, where numbers belong")
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    values = values.reshape(shape, order="F" if is_fortran else "C")
    if not values.min(initial=0) >= 0:
        raise BadFile(f"{name} has negative values or NaN; a silent cell has to be 0")
    return values


def _roll(name: str, data: bytes) -> Roll:
    return _array(name, data) > 0


def _metadata(data: bytes) -> dict[str, Any]:
    file = io.BytesIO(data)
    if _header(file)[2].hasobject:
        # NumPy pickles a dict as an array of one object. The unpickler returns its stand-in.
        match getattr(unpickle.load(file.read()), "parts", None):
            case [[dict() as metadata], *_]:
                return metadata
    raise BadFile("its metadata is not a dict")


def _number(metadata: dict[str, Any], key: str) -> float | None:
    value = metadata.get(key)
    if not isinstance(value, int | float | str | None):
        value = unpickle.as_array(value, _LARGEST_NUMBER_BYTES).item()
    if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise BadFile(f"its metadata has {key}: {value!r}, where a number above 0 belongs")
    return value


def read_measures(entries: dict[str, bytes]) -> tuple[Roll, float | None]:
    """Return StreamMUSE's measures as one roll of planes x pitches x steps, and the tempo."""
    metadata = _metadata(entries[METADATA])
    found = [name for name in entries if re.fullmatch(r"measure_\d+", name)]
    declared = _number(metadata, "num_measures") or len(found)
    names = [f"measure_{number}" for number in range(len(found))]
    if missing := [name for name in names or ["measure_0"] if name not in entries]:
        raise BadFile(f"lacks {abridged(missing)}")
    if declared != len(found):
        raise BadFile(f"has {len(found)} measures, and its metadata says {declared:g}")
    measures = {name: _roll(name, entries[name]) for name in names}
    for name, measure in measures.items():
        if measure.shape[:-1] != (_PLANES, len(PIANO_KEYS)):
            raise BadFile(f"{name} has the shape {measure.shape}, and not (4, 88, steps)")
    _check_cells((_PLANES, len(PIANO_KEYS), sum(m.shape[2] for m in measures.values())))
    return np.concatenate(list(measures.values()), axis=2), _number(metadata, "bpm")


def read_pypianoroll(
    entries: dict[str, bytes],
) -> tuple[list[tuple[str, Part]], int, TempoMap | None]:
    """Return the name and notes of each track but the drums, the steps in a beat, and the tempo."""
    from scipy.sparse import csc_array

    info, tracks = json.loads(entries[PYPIANOROLL]), []
    steps_per_beat = int(info.get("resolution") or info["beat_resolution"])
    for number in sorted(filter(str.isdecimal, info), key=int):
        if info[number].get("is_drum"):
            continue
        name = f"pianoroll_{number}"
        if name in entries:
            roll = _roll(name, entries[name])
        else:
            data, indices, indptr, shape = (
                _array(name, entries[f"{name}_csc_{part}"])
                for part in ("data", "indices", "indptr", "shape")
            )
            _check_cells(shape.tolist())
            sparse = csc_array((data > 0, indices, indptr), shape=shape)
            sparse.check_format(full_check=True)
            roll = sparse.toarray()
        if roll.size:
            tracks.append((str(info[number].get("name") or ""), notes_of(roll.T)))
            check_length(sum(len(part) for _, part in tracks), 0)
    bpm = _array("tempo", entries["tempo"]).ravel() if "tempo" in entries else np.zeros(0)
    changes = np.flatnonzero(np.diff(bpm, prepend=0)).tolist()
    paces = [(step / steps_per_beat, 60 / float(bpm[step])) for step in changes if bpm.all()]
    return tracks, steps_per_beat, TempoMap(paces) if paces else None


def _axis_of_pitch(roll: Roll) -> int:
    """Where both sides fit: notes last for several steps, and semitones seldom sound together."""
    fitting = [axis for axis, size in enumerate(roll.shape) if size in LOWEST_PITCH]
    if len(fitting) == 1:
        return fitting[0]
    neighbours = [int((side[1:] & side[:-1]).sum()) for side in (roll, roll.T)]
    if max(neighbours) <= max(3 * min(neighbours), roll.sum() / 4):
        raise BadFile(
            f"has the shape {roll.shape}, so either axis could be the pitch; add pitch_axis: 0 or 1"
        )
    return neighbours.index(min(neighbours))


def read_plain(entries: dict[str, bytes], pitch_axis: int | None) -> Roll:
    """Return the file's one array as pitches x steps."""
    if len(entries) != 1:
        raise BadFile(
            f"has the entries {abridged(entries)}; a piano roll has either metadata and measures, "
            "or one array"
        )
    roll = _roll(*next(iter(entries.items())))
    if roll.ndim != 2 or not LOWEST_PITCH.keys() & set(roll.shape):
        raise BadFile(f"has the shape {roll.shape}, and not (88, steps) or (128, steps)")
    roll = roll.T if (_axis_of_pitch(roll) if pitch_axis is None else pitch_axis) else roll
    if len(roll) not in LOWEST_PITCH:
        raise BadFile(f"has {len(roll)} rows along pitch_axis, and not 88 or 128")
    return roll


def notes_of(sounding: Roll, onsets: Roll | None = None) -> Part:
    """A note starts at an onset. Cells that start to sound without one are tied over."""
    if onsets is not None:
        sounding = sounding | onsets
    padded = np.pad(sounding, ((0, 0), (1, 1)))
    rises = sounding & ~padded[:, :-2]
    onsets = rises if onsets is None else onsets
    check_length(int(np.count_nonzero(rises | onsets)), 0)
    ends = sounding & (~padded[:, 2:] | np.pad(onsets[:, 1:], ((0, 0), (0, 1))))
    (keys, first), (_, last) = np.nonzero(rises | onsets), np.nonzero(ends)
    columns = first, last + 1 - first, keys + LOWEST_PITCH[len(sounding)], onsets[keys, first]
    return as_part(np.stack(columns, axis=1))
