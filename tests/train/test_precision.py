"""`precision: auto`, on either kind of processor."""

import pytest
from helpers import own_task_study, train_here

from everyrank.train import environment


@pytest.mark.parametrize(("flags", "chosen"), [("avx2 fma", "fp32"), ("avx2 avx512_bf16", "bf16")])
def test_auto_takes_bf16_only_where_the_processor_has_it(tmp_path, monkeypatch, flags, chosen):
    monkeypatch.setattr(environment, "_cpu_field", lambda name: flags if name == "flags" else "")
    auto, named = (
        train_here(own_task_study(tmp_path / precision, "WithPlan", precision=precision))
        for precision in ("auto", chosen)
    )
    assert auto["environment"]["precision"] == chosen
    assert auto["weights_sha256"] == named["weights_sha256"]
