"""What the report's page says, and in which order."""

import base64
import io
import json
import re
import shutil
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pytest
from helpers import result_of
from PIL import Image
from reported import HOSTILE, change_record, copy_of_trained, trained

from everyrank import FollowUp, ShardDataset, load_study, load_tables
from everyrank.report import plots
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return trained(tmp_path_factory)


@pytest.fixture(scope="module")
def page(folder):
    return (folder / "results/report.html").read_text()


@pytest.fixture
def study(tmp_path_factory, tmp_path, monkeypatch):
    """A copy to plant faults in. Its figures are not drawn, as that is the slow part."""
    monkeypatch.chdir(copy_of_trained(tmp_path_factory, tmp_path))
    monkeypatch.setattr(plots, "embed", lambda *_: "")
    return load_study("study.yaml")


def page_of(study, **changes):
    write_report(replace(StudyResults.gather(study), **changes))
    return study.layout.report.read_text()


def test_the_page_leads_with_the_verdict_the_comparison_and_the_curves(page):
    parts = ["verdict good", "Compared with base on test accuracy", "Plot: validation_loss"]
    parts += ['id="runs"', 'id="checks"', 'id="methods"']
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    links = re.findall(r'href="#([^"]+)"', page)
    assert len(links) == 8
    assert all(f'id="{link}"' in page for link in links)
    assert re.search(r">validation loss</th><th[^>]*>test loss<", page)
    assert "too few seeds" in page


def test_a_variants_name_stays_text(page):
    assert "&lt;b&gt;50%_of $x$ &amp; λ" in page
    assert "<b>" not in page


def test_the_curves_show_each_variants_chosen_setting_in_a_band(folder):
    drawn = (folder / "results/plots/experiments/wide/validation_loss.svg").read_text()
    assert len(re.findall(r'id="\w*PolyCollection_', drawn)) == 2
    assert "base" in drawn
    assert HOSTILE[3:-4] in drawn


def test_checks_that_do_not_apply_are_not_counted_as_passed(folder, page):
    applies = load_tables(folder / "results")["checks"]["applies"]
    assert 0 < applies.sum() < len(applies)
    assert f"All {applies.sum()} checks passed" in page
    assert f'<details id="passed"><summary>{applies.sum()} passed' in page
    assert page.count(">passed</td>") == applies.sum()


def test_the_methods_come_from_the_records(folder, page):
    with chdir(folder):
        result = result_of(load_study("study.yaml"), "cnn")
    dataset = json.loads((folder / "results/data/images/dataset.json").read_text())
    methods = page[page.index('id="methods"') :]
    for fact in (
        "60 train, 20 validation and 20 test samples",
        "for 6 steps of 16 rows",
        "sets model.hidden=64; optimizer.lr=0.01 had the best mean validation loss",
        "seeds 1, 2 and 3",
        f"torch {result['environment']['torch']}",
        result["weights_sha256"][:12],
        dataset["fingerprint"][:12],
        "of the training samples are a validation split.",
        "snakemake --cores all wide --forcerun train_wide --configfile study.yaml",
    ):
        assert fact in methods


def test_the_worst_mistakes_are_shown_with_their_own_images(folder, page):
    with chdir(folder):
        found = result_of(load_study("study.yaml"), "cnn")["evaluations"][-1]["test_mistakes"]
    test = ShardDataset(folder / "results/data/images/test")
    images = {int(sample["__key__"]): sample["image"] for sample in test}
    gallery = page.partition("Worst mistakes")[2].partition("</div>")[0]
    shown = re.findall(r'base64,([^"]+)"', gallery)
    assert len(shown) > 1
    for mistake, picture in zip(found, shown, strict=True):
        png = io.BytesIO(base64.b64decode(picture))
        assert (np.asarray(Image.open(png)) == images[mistake["key"]][..., 0]).all()


def test_a_failed_check_stays_open_and_the_records_own_warnings_are_shown(study):
    check = {"check": "parity", "passed": False, "value": 2, "limit": 1, "detail": "far off"}
    kept = [{"time": "2025-01-02T00", "changes": ["the code of mine.py"]}]
    result = study.runs_of("wide")[0].folder / "result.json"
    change_record(result, checks=[check], kept=kept, shared_gpus=True)
    counts = {"train": {"<cat>": 1234, "dog": 5}, "test": {"dog": 2}}
    dataset = study.layout.data("rows") / "dataset.json"
    change_record(dataset, class_counts=counts, warnings=["A <class> is rare."])
    page = page_of(study)
    top = page[page.index("<body>") : page.index("<details")]
    assert re.search(r"1 of \d+ checks failed(?s:.*)far off", top)
    assert "verdict good" not in page
    assert "do not trust the comparison" in top
    assert "was kept on 2025-01-02, in spite of the code of mine.py" in top
    assert "rows: A &lt;class&gt; is rare." in top
    assert "shared GPUs" in page
    assert re.search(r"&lt;cat&gt;</td><td[^>]*>1,234</td><td[^>]*>0<", page)


def test_a_failed_invocation_never_looks_green(study):
    page = page_of(study, failed_jobs=["mine"])
    assert "verdict good" not in page
    assert "The pipeline failed. Not done: mine." in page


def test_a_job_that_has_yet_to_follow_training_leaves_the_study_incomplete(study, monkeypatch):
    jobs = {"sample": FollowUp("mine.py:sample", "samples")}
    monkeypatch.setattr(type(study.run("cnn").settings), "follow_ups", lambda _: jobs)
    page = page_of(study)
    assert "The study is incomplete" in page
    assert "Not done after training: sample for cnn/default." in page


def test_a_study_with_nothing_done_has_a_page_and_loses_its_old_paper_tables(study):
    for part in ("runs", "data", "audits"):
        shutil.rmtree(study.layout.root / part)
    assert "17 not run" in page_of(study)
    page_of(load_study("study.yaml", overrides={"experiments": {"wide": {"variants": None}}}))
    assert not list(study.layout.tables.glob("comparison-*"))
    assert (study.layout.tables / "summary.md").read_text().startswith("| experiment |")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_tables_fit_a_laptop_and_the_page_a_phone(folder):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
        page.goto((folder / "results/report.html").as_uri())
        overflows = "tables => tables.map(table => table.scrollWidth - table.clientWidth)"
        assert page.eval_on_selector_all(".runs, .scores, .differences", overflows) == [0] * 7
        assert not page.locator("#passed table").is_visible()
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
