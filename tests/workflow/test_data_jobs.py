"""The work on a large dataset, spread over jobs."""

import os
from unittest.mock import Mock

import pytest
from helpers import files_in, sharded_study, snakemake, write_documents, write_study

from everyrank import load_study
from everyrank.data.sources.parts import Part
from everyrank.study.digests import Digests
from everyrank.study.jobs import shard_dataset
from everyrank.study.state import StudyState
from everyrank.workflow import Planner
from everyrank.workflow.stamps import stamps_of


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


def test_the_stamp_of_a_part_holds_until_the_source_changes(tmp_path):
    source = write_documents(tmp_path / "web.jsonl")
    study = load_study(write_study(tmp_path, {"web": {"kind": "text", "source": source}}))
    shard_dataset(study, "web", part=Part(1, 2))
    stamp = study.layout.stamp("parts", "web", "1-of-2")
    stamp.parent.mkdir(parents=True)
    stamp.touch()
    assert dict(stamps_of(StudyState(study)))[stamp]
    write_documents(source, 41)
    assert dict(stamps_of(StudyState(study)))[stamp] is None


@pytest.mark.slow
def test_the_pipeline_joins_the_parts_and_another_number_of_jobs_runs_nothing(tmp_path):
    web = {"kind": "text", "source": write_documents(tmp_path / "web.jsonl")}
    alone = sharded_study(tmp_path / "alone", {"web": web})
    study = write_study(tmp_path, {"web": web | {"jobs": 2}})
    assert "join web, part 2-of-2" in snakemake(study, "shard_web").stdout
    assert files_in(tmp_path / "results/data/web") == files_in(alone.layout.data("web"))
    write_study(tmp_path, {"web": web | {"jobs": 3}})
    assert "Nothing to be done" in snakemake(study, "shard_web", "--dry-run").stdout
