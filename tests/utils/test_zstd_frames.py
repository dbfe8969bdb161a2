"""zstd files as other tools write them, whole and cut."""

import io
import random
from itertools import accumulate

import pytest
from helpers import zstd

from everyrank.utils.zstd_frames import ZstdFrames

SKIPPABLE = b"\x5e\x2a\x4d\x18" + (3).to_bytes(4, "little") + b"abc"


def unpack(frames, size):
    reader = frames.unpacked()
    return b"".join(iter(lambda: reader.read(size), b""))


@pytest.mark.parametrize("seed", range(20))
def test_any_run_of_frames_is_read_whole_and_any_cut_inside_one_is_noticed(seed):
    draw = random.Random(seed)
    # Empty, raw, repeated and compressed blocks, of which the last three fill several.
    contents = [b"", draw.randbytes(140_000), bytes(300_000), b"%d rows\n" % seed * 40_000]
    chosen = [(draw.choice(contents), draw.random() < 0.8) for _ in range(draw.randint(1, 4))]
    parts = [zstd(content, checksum) for content, checksum in chosen]
    parts.insert(draw.randint(0, len(parts)), SKIPPABLE)
    data, seen = b"".join(parts), bytearray()
    frames = ZstdFrames(io.BytesIO(data), seen.extend)
    assert unpack(frames, draw.choice([512, 1 << 20])) == b"".join(c for c, _ in chosen)
    assert seen == data
    assert frames.all_have_checksums == all(checksum for _, checksum in chosen)
    ends = set(accumulate(map(len, parts)))
    for cut in {end + draw.randint(-9, 9) for end in ends} | {0, draw.randrange(len(data))}:
        if 0 <= cut < len(data) and cut not in ends:
            with pytest.raises(EOFError):
                unpack(ZstdFrames(io.BytesIO(data[:cut])), 1 << 20)
