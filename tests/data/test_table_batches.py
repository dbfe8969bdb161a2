"""A table's rows are parsed and stored many at a time, with the result of one at a time."""

import random
from unittest.mock import patch

import numpy as np
import pytest
from helpers import files_in, write_study

from everyrank import load_study
from everyrank.data.shards import codec
from everyrank.data.sources.table import numbers
from everyrank.study.jobs import shard_dataset
from everyrank.utils import compression

ODD_LINES = ["", "# note", ",,", "x,town,label", "X,Town,Label", "1,2", "1,a,b,c", "1,a,b,"]
ODD_LINES += ["one,a,b", ",a,b", " 1, a ,b", '1,"a\nb",b', '1,"a,b",a', "1,\xa0é,a", "1,a,"]
ODD_LINES += [
    "-0,a,b",
    "nan,a,b",
    "1e39,a,b",
    "1_0,a,b",
    "-999,a,b",
    "true,a,b",
    "1 ,a,b",
    "\f1,a,b",
]


@pytest.mark.parametrize("seed", range(4))
def test_cores_blocks_and_the_quick_parser_change_no_byte(tmp_path, seed):
    draw = random.Random(seed)
    lines = [f"{draw.gauss():.4f},{draw.choice('pqr')},{draw.choice('ab')}" for _ in range(400)]
    for line in ODD_LINES:
        lines.insert(draw.randrange(20, 400), line)
    (tmp_path / "t.csv").write_text("\n".join(["x,town,label", *lines]))
    table = {"kind": "table", "source": tmp_path / "t.csv", "categories": ["town"]}
    table |= {"missing_values": ["-999"]} if seed > 1 else {}

    def written(name, cores):
        study = load_study(write_study(tmp_path / name, {"d": table | {"on_bad_file": "skip"}}))
        shard_dataset(study, "d", cores)
        return files_in(study.layout.data("d"))

    with patch.object(numbers, "parse_lines", return_value=None):
        row_by_row = written("slow", 1)
    with patch.object(compression, "PIECE", 50 + seed):
        assert written("quick", 1 + seed % 2) == row_by_row


def test_rows_that_are_encoded_together_have_the_bytes_of_each_alone():
    fields = {"features": np.arange(10, dtype=np.float32).reshape(5, 2)[:, ::-1]}
    fields |= {"label": [1, 1.0, 0.0, -0.0, 1], "categories": [["a"], ["é"], [], ["a"], [""]]}
    alone = [codec.encode(0, {name: own[row] for name, own in fields.items()}) for row in range(5)]
    assert codec.encode_each(fields) == alone
