"""Sweeps in the tables and the report, and the documents that are made from the schema."""

import base64
import io
import json
import statistics

import jsonschema
import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import ROOT, on_ranks, result_of, sharded_study, write_idx
from PIL import Image

from everyrank import ShardDataset, load_tables
from everyrank.cli import main
from everyrank.report import previews
from everyrank.report.evidence import Evidence
from everyrank.report.page import write_report
from everyrank.report.table_files import as_latex, as_markdown, write_tables
from everyrank.study import reference
from everyrank.study.document import read_document

NAMES = pd.DataFrame({"name": ["50%_of $x$ & {y}", "a|<b>\n*c*", "=1+1", "'007", "NA"], "n": 1})


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    sweep = {"seed": [1, 2, 3], "world_size": [1, 2]}
    mlp = {"task": "mlp", "dataset": "rows", "micro_batch": 7, "epochs": 5, "sweep": sweep}
    datasets = {"rows": {"kind": "table", "source": "demo-table"}}
    study = sharded_study(tmp_path_factory.mktemp("sweep"), datasets, {"mlp": mlp})
    for size in (1, 2):
        on_ranks(size, study, *(run.label for run in study.runs if run.settings.world_size == size))
    write_report(Evidence.gather(study))
    assert "Over seeds" in study.layout.report.read_text()
    assert (study.layout.plots / "experiments/mlp/loss.svg").exists()
    return load_tables(study.layout.root)


def test_the_summary_is_over_seeds_for_each_other_value(tables):
    summary = tables["summary"].query("metric == 'test_loss'")
    losses = tables["runs"].query("world_size == 1")["test_loss"].tolist()
    assert summary[["world_size", "n"]].to_numpy().tolist() == [[1, 3], [2, 3]]
    assert summary["mean"].tolist() == pytest.approx([statistics.mean(losses)] * 2)
    assert summary["std"].tolist() == pytest.approx([statistics.stdev(losses)] * 2)


def test_a_sweep_over_world_size_gets_speed_ups(tables):
    one, two = tables["runs"].query("seed == 2").itertuples()
    assert (one.speedup, one.efficiency) == (1, 1)
    assert two.speedup == pytest.approx(two.samples_per_s / one.samples_per_s)
    assert two.efficiency == pytest.approx(two.speedup / 2)
    assert {"speedup", "efficiency"} <= set(tables["summary"]["metric"])


def test_the_worst_mistakes_are_shown_with_their_own_images(tmp_path):
    write_idx(tmp_path / "images")
    cnn = {"task": "cnn", "dataset": "d", "steps": 1}
    study = sharded_study(
        tmp_path, {"d": {"kind": "images", "source": tmp_path / "images"}}, {"e": cnn}
    )
    on_ranks(1, study, "e")
    found = result_of(study, "e")["evaluations"][-1]["test_mistakes"]
    images = {int(s["__key__"]): s["image"] for s in ShardDataset(study.layout.data("d") / "test")}
    shown = previews.mistakes(Evidence.gather(study), "d", found)
    assert len(shown) > 1
    for mistake, picture in zip(found, shown, strict=True):
        png = io.BytesIO(base64.b64decode(picture["image"].partition(",")[2]))
        assert (np.asarray(Image.open(png)) == images[mistake["key"]][..., 0]).all()


def test_names_stay_text_in_csv_markdown_and_latex(tmp_path):
    write_tables({"summary": NAMES}, tmp_path / "tables")
    pd.testing.assert_frame_equal(load_tables(tmp_path)["summary"], NAMES)
    assert "\n'=1+1," in (tmp_path / "tables/summary.csv").read_text()
    assert r"| a\|\<b\> \*c\* | 1 |" in as_markdown(NAMES)
    assert r"50\%\_of \$x\$ \& \{y\} & 1 \\" in as_latex(NAMES)


def test_a_swept_switch_is_not_worded_as_a_verdict():
    assert as_markdown(pd.DataFrame({"lora": [True, False]})).endswith("| true |\n| false |\n")


def test_the_generated_documents_are_current():
    assert (ROOT / "docs/study-file.md").read_text() == reference.markdown()
    assert (ROOT / "config/study.schema.json").read_text() == reference.json_schema()


def test_the_json_schema_takes_the_shipped_studies_and_refuses_a_misspelling():
    schema = json.loads(reference.json_schema())
    for path in ROOT.glob("config/*.yaml"):
        jsonschema.validate(read_document(path)[0], schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            yaml.safe_load("datasets: {d: {kind: midi, source: x, splt: 1}}"), schema
        )


def test_init_refuses_to_overwrite(tmp_path, capsys):
    (tmp_path / "Snakefile").write_text("mine")
    with pytest.raises(SystemExit):
        main(["init", str(tmp_path)])
    assert "already has Snakefile" in capsys.readouterr().err
    assert (tmp_path / "Snakefile").read_text() == "mine"
