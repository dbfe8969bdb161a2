"""The verdict on runs that have to end with one hash."""

import json

from helpers import sharded_study, train_here

from everyrank.report.study_results import StudyResults


def test_different_hashes_are_traced_to_a_step_and_tensor_ranks_count(tmp_path):
    base = {"task": "mlp", "dataset": "d", "steps": 3, "parity_steps": 0}
    experiments = {"a": base, "b": base | {"tensor_parallel": 2}}
    study = sharded_study(tmp_path, {"d": {"kind": "table", "source": "demo-table"}}, experiments)
    result, (one, other) = train_here(study, "a"), study.runs

    def verdict(**changes):
        results = {one.label: result, other.label: result | changes}
        return StudyResults(study, {}, {}, results, "").checks()[-1]

    assert verdict()["applies"] and verdict()["passed"]
    assert verdict()["detail"].endswith("with tensor_parallel 1, 2")
    record = json.loads((one.folder / "steps.json").read_text())
    record["steps"][1]["loss"] += 1
    other.folder.mkdir(parents=True)
    (other.folder / "steps.json").write_text(json.dumps(record))
    failed = verdict(weights_sha256="another")
    assert not failed["passed"] and "they part at step 2" in failed["detail"]
