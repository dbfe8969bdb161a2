"""The documents that are made from the schema, and `everyrank init`."""

import json

import jsonschema
import pytest
import yaml
from helpers import ROOT

from everyrank.cli import main
from everyrank.study import reference
from everyrank.study.document import read_document
from everyrank.utils.findings.reference import markdown as findings_page
from everyrank.utils.settings import merged


def test_the_generated_documents_are_current():
    assert (ROOT / "docs/reference/study-file.md").read_text() == reference.markdown()
    assert (ROOT / "config/study.schema.json").read_text() == reference.json_schema()
    assert (ROOT / "docs/reference/findings.md").read_text() == findings_page()


def test_the_json_schema_takes_the_shipped_studies_and_refuses_a_misspelling():
    schema = json.loads(reference.json_schema())
    for path in ROOT.glob("config/*.yaml"):
        below = read_document(ROOT / "config/study.yaml")[0] if path.stem == "rehearsal" else {}
        jsonschema.validate(merged(below, read_document(path)[0]), schema)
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
