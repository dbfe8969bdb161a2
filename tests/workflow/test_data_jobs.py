"""The work on a large dataset, spread over jobs."""

import os
from unittest.mock import Mock

import pytest
from helpers import write_study

from everyrank import load_study
from everyrank.study.digests import Digests
from everyrank.workflow import Planner


@pytest.mark.parametrize(
    ("jobs", "gib", "on_cluster", "has_rule", "expected"),
    [
        ("auto", 3, True, False, 3),
        ("auto", 3, False, False, 1),
        ("auto", 3, True, True, 1),
        ("auto", 0.01, True, False, 1),
        ("auto", 500, True, False, 64),
        (5, 0.01, False, False, 5),
    ],
)
def test_a_cluster_gets_a_job_for_each_gib(tmp_path, jobs, gib, on_cluster, has_rule, expected):
    source = tmp_path / "web.jsonl"
    source.touch()
    os.truncate(source, int(gib * 2**30))
    workflow = Mock(is_main_process=False, non_local_exec=on_cluster, remote_exec=False)
    workflow.modifier.is_main_snakefile.return_value = False
    workflow.resource_settings = Mock(overwrite_scatter={}, default_resources=None)
    workflow.rules = [Mock(is_producer=lambda _: has_rule)]
    datasets = {"web": {"kind": "text", "source": str(source), "jobs": jobs}}
    planner = Planner(workflow, {"results": str(tmp_path / "results"), "datasets": datasets})
    assert planner.data_jobs("web") == expected


def test_the_number_of_jobs_makes_nothing_out_of_date(tmp_path):
    def digest(**keys):
        datasets = {"d": {"kind": "text", "source": "python-docs"} | keys}
        return Digests(load_study(write_study(tmp_path, datasets))).dataset("d")

    assert digest() == digest(jobs=4) != digest(shard_samples=4)
