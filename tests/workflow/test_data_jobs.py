"""The work on a large dataset, spread over jobs."""

import os

import pytest
from helpers import files_in, sharded_study, snakemake, write_documents, write_study

from everyrank import load_study
from everyrank.study.digests import Digests
from everyrank.study.state import StudyState
from everyrank.workflow.plan import data_jobs


@pytest.mark.parametrize(
    ("jobs", "gib", "on_cluster", "expected"),
    [
        ("auto", 3, True, 3),
        ("auto", 3, False, 1),
        ("auto", 0.01, True, 1),
        ("auto", 500, True, 64),
        (5, 0.01, False, 5),
    ],
)
def test_a_cluster_gets_a_job_for_each_gib(tmp_path, jobs, gib, on_cluster, expected):
    source = tmp_path / "web.jsonl"
    source.touch()
    os.truncate(source, int(gib * 2**30))
    study = write_study(tmp_path, {"web": {"kind": "text", "source": source, "jobs": jobs}})
    assert data_jobs(StudyState(load_study(study)), "web", on_cluster) == expected


def test_the_number_of_jobs_makes_nothing_out_of_date(tmp_path):
    def digest(**keys):
        datasets = {"d": {"kind": "text", "source": "python-docs"} | keys}
        return Digests(load_study(write_study(tmp_path, datasets))).dataset("d")

    assert digest() == digest(jobs=4) != digest(shard_samples=4)


@pytest.mark.slow
def test_the_pipeline_joins_the_parts_and_another_number_of_jobs_runs_nothing(tmp_path):
    web = {"kind": "text", "source": write_documents(tmp_path / "web.jsonl")}
    alone = sharded_study(tmp_path / "alone", {"web": web})
    study = write_study(tmp_path, {"web": web | {"jobs": 2}})
    assert "join web, part 2-of-2" in snakemake(study, "shard_web").stdout
    assert files_in(tmp_path / "results/data/web") == files_in(alone.layout.data("web"))
    write_study(tmp_path, {"web": web | {"jobs": 3}})
    assert "Nothing to be done" in snakemake(study, "shard_web", "--dry-run").stdout
