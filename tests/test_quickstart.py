"""The quickstart at its real size, and its report in a real browser."""

import shutil
import sys

import pytest
from helpers import ROOT, run, snakemake_command

from everyrank import load_tables
from everyrank.music.baselines import ngram_loss

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quickstart")
    run(*snakemake_command(None), cwd=folder)
    assert "Nothing to be done" in run(*snakemake_command(None), cwd=folder).stdout
    return folder / "results"


def test_the_cnn_reaches_95_percent_with_one_hash_at_two_world_sizes(results):
    runs = load_tables(results)["runs"].query("experiment == 'cnn'")
    assert runs["world_size"].tolist() == [1, 2]
    assert runs["weights_sha256"].nunique() == 1
    assert runs["test_accuracy"].min() >= 0.95


def test_the_piano_model_beats_a_bigram_model(results):
    (loss,) = load_tables(results)["runs"].query("experiment == 'piano'")["test_loss"]
    assert loss < ngram_loss(results / "data/chorales", 2)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_opens_offline_fits_a_phone_and_plays_its_music(results):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 380, "height": 800}, offline=True)
        errors, fetched = [], []
        page.on("pageerror", errors.append)
        page.on("request", lambda request: fetched.append(request.url.partition(":")[0]))
        page.goto((results / "report.html").as_uri())
        assert "checks passed" in page.inner_text(".verdict.good")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        button = page.locator("button").first
        button.click()
        assert button.inner_text() == "Stop"
        loudest = button.evaluate(
            """async (button) => {
                const audio = new OfflineAudioContext(1, 44100 * 10, 44100);
                schedule(audio, JSON.parse(button.dataset.notes));
                return (await audio.startRendering()).getChannelData(0).reduce((a, b) => Math.max(a, b));
            }"""
        )
        assert 0.05 < loudest <= 1
        assert (errors, fetched.count("file"), set(fetched) - {"file", "data"}) == ([], 1, set())


def test_runs_killed_at_random_moments_resume_to_the_same_hash():
    output = run(sys.executable, ROOT / "benchmarks/kill_and_resume.py", "--trials", 3).stdout
    assert "3 of 3 hashes equal" in output
