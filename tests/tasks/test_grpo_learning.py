"""GRPO on a real pretrained model."""

import pytest
from helpers import ROOT, snakemake

from everyrank import load_tables


@pytest.mark.long
def test_the_first_steps_of_the_shipped_study_improve_held_out_sums(tmp_path):
    (tmp_path / "grpo.yaml").write_text((ROOT / "config/grpo.yaml").read_text())
    snakemake(
        tmp_path / "grpo.yaml",
        "--config",
        "experiments={grpo: {steps: 12, parity_steps: 1}}",
    )
    (result,) = load_tables(tmp_path / "results/grpo")["runs"].itertuples()
    assert result.test_accuracy > result.initial_test_accuracy_ci_high
