"""A user's task and dataset kind have the hooks of the built-in ones, as the manual shows them."""

import re
import sys

import pytest
from helpers import ROOT, run, snakemake

from everyrank import load_study, load_tables
from everyrank.utils.errors import StudyError


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Write out each example of the page that starts with its file's name."""
    page = (ROOT / "docs/how-to/extending.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "points.txt").write_text("".join(f"{n / 9} {2 * n / 9}\n" for n in range(20)))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "study.yaml"


def test_their_settings_are_checked_without_torch(study):
    code = (
        "import sys, everyrank; everyrank.load_study('study.yaml'); print('torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", code).stdout == "False\n"
    with pytest.raises(StudyError, match="did you mean 'hidden'"):
        load_study(study, overrides={"experiments": {"fit": {"model": {"hiden": 3}}}})
    with pytest.raises(StudyError, match=r"make model.hidden \(7\) a multiple"):
        load_study(study, overrides={"experiments": {"fit": {"model": {"hidden": 7}}}})
    with pytest.raises(StudyError, match="did you mean 'separator'"):
        load_study(study, overrides={"datasets": {"points": {"seperator": ";"}}})


@pytest.mark.slow
def test_the_pipeline_splits_follows_up_and_reports_them(study):
    assert "rule describe_fit" in snakemake(study, "-n").stdout
    snakemake(study)
    results = study.with_name("results")
    assert "Shard(0) over tensor" in set(load_tables(results)["parameters"]["placement"])
    assert (results / "runs/fit/default/description/size.txt").read_text() == "8"
    page = (results / "report.html").read_text()
    assert "<h3>The fit</h3>" in page
    assert "float32 [1]" in page
    assert "Nothing to be done" in snakemake(study).stdout
