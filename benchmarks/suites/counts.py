"""What a step would ask of a GPU's host, counted on the tests' pretend device."""

import json
import sys
from collections.abc import Iterator

from common import SCRIPTS, output_of

_TESTS = SCRIPTS.parent / "tests"
_LAYERS_OF_QWEN3 = 28


def _printed_by(*command: object) -> dict:
    return json.loads(output_of(list(map(str, [sys.executable, *command]))).splitlines()[-1])


def table() -> Iterator[str]:
    script = _TESTS / "count_step_work.py"
    alone, on_two = (
        _printed_by(script),
        _printed_by(SCRIPTS / "launch.py", "torchrun", "--nproc-per-node", 2, script),
    )
    sampling = _printed_by(_TESTS / "count_language_work.py", _LAYERS_OF_QWEN3)
    yield "| Work | Operations | Host waits | Blocking collectives on 2 ranks | Pickled |"
    yield "| --- " * 5 + "|"
    for name, work in (("cnn", "A step of the CNN"), ("piano", "A step of a 16-layer piano model")):
        cells = [alone[name][key] for key in ("operations", "waits")]
        cells += [on_two[name][key] for key in ("blocking", "pickled")]
        yield f"| {work} | {' | '.join(map(str, cells))} |"
    for name, sampler in (("auto", "merged"), ("plain", "plain")):
        operations, waits = (sampling[name][key] for key in ("operations", "waits"))
        yield f"| A token of GRPO, `sampler: {sampler}` | {operations:,.0f} | {waits:.2f} | | |"
