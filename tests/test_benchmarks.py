"""The arithmetic of the speed table. Nothing here is timed."""

import pytest
import torch
from speed import measure, table_rows
from suites import Race, Rival
from suites.piano import flops_per_token
from torch.utils.flop_counter import FlopCounterMode

from everyrank.tasks.piano.settings import Piano
from everyrank.tasks.piano.task import PianoTask


def test_contenders_alternate_and_ratios_are_taken_within_a_repeat():
    calls = []

    def contender(name, *rates):
        remaining = iter(rates)
        return lambda: calls.append(name) or next(remaining)

    rivals = [
        Rival("slow", contender("s", 1, 10, 1)),
        Rival("fast", contender("f", 4, 40, 6)),
    ]
    race = Race("Work", "things/s", contender("e", 2, 20, 3), rivals)
    slow, fast = table_rows(race, measure(race, repeats=3))
    assert "".join(calls) == "esf" + "fse" + "esf"
    assert slow.endswith("| 1.00 (1.00 to 10.00) | 2.00 (2.00 to 3.00) |")
    assert fast.endswith("| 0.50 (0.50 to 0.50) |")


def test_flops_are_torchs_count_less_the_masked_half_of_attention():
    given = {"task": "piano", "dataset": "d", "model": {"attention": "eager"}}
    vocabulary = ["PAD_None", "BOS_None", "EOS_None", "a", "b"]
    task = PianoTask(Piano.model_validate(given), {"vocabulary": vocabulary})
    sizes, model = task.settings.model, task.build_model()
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, sizes.max_seq_len, dtype=torch.int64)).logits.sum().backward()
    masked = counter.get_flop_counts()["Global"][torch.ops.aten.bmm] // 2
    expected = (counter.get_total_flops() - masked) / sizes.max_seq_len
    assert flops_per_token(sizes, len(vocabulary)) == pytest.approx(expected, rel=1e-4)
