"""The quickstart at its real size from an installed wheel, and its report in a real browser."""

import re
import shutil
import sys

import pytest
from environments import environment_with
from helpers import ROOT, run

from everyrank import load_tables
from everyrank.tasks.piano.baselines import ngram_loss

pytestmark = pytest.mark.slow
OUTSIDE = {"PYTHONPATH": ""}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment that holds only the wheel, its dependencies and the quickstart's data."""
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    environment_with(folder / "env", "torch")
    (wheel,) = folder.glob("*.whl")
    pip = [folder / "env/bin/pip", "install", "--constraint", ROOT / "constraints.txt"]
    run(*pip, f"{wheel}[quickstart]", env=OUTSIDE)
    yield folder / "env/bin"
    shutil.rmtree(folder)  # It is large, and pytest would keep it.


def new_folder(installed, folder):
    output = run(installed / "everyrank", "init", folder, env=OUTSIDE).stdout
    assert "grpo (peft)" in output
    assert "quickstart (" not in output
    return lambda *arguments: (
        run(installed / "snakemake", *arguments, cwd=folder, env=OUTSIDE).stdout
    )


@pytest.fixture(scope="module")
def results(installed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quickstart")
    snakemake = new_folder(installed, folder)
    snakemake("--cores", 2)
    assert "Nothing to be done" in snakemake("--cores", 2)
    return folder / "results"


def test_the_cnn_reaches_95_percent_with_one_hash_at_two_world_sizes(results):
    runs = load_tables(results)["runs"].query("experiment == 'cnn'")
    assert runs["world_size"].tolist() == [1, 2]
    assert runs["weights_sha256"].nunique() == 1
    assert runs["test_accuracy"].min() >= 0.95


def test_the_split_mlp_has_one_hash_on_one_rank_and_on_two_and_the_report_checks_it(results):
    checks = load_tables(results)["checks"].query("check == 'same_bits'").set_index("subject")
    assert checks.loc["mlp/default = mlp_one_rank/default", ["passed", "applies"]].all()


def test_the_cnn_has_the_hash_that_the_readme_prints(results):
    """The environment has the versions of constraints.txt, so only the processor varies."""
    (printed,) = re.findall(r"\b[0-9a-f]{64}\b", (ROOT / "README.md").read_text())
    runs = load_tables(results)["runs"].query("experiment == 'cnn'")
    assert set(runs["weights_sha256"]) == {printed}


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
                const sound = await audio.startRendering();
                return sound.getChannelData(0).reduce((a, b) => Math.max(a, b));
            }"""
        )
        assert 0.05 < loudest <= 1
        assert (errors, fetched.count("file"), set(fetched) - {"file", "data"}) == ([], 1, set())


@pytest.mark.long
def test_an_install_from_a_git_url_runs_a_study_and_finds_the_gpu_profile(
    installed, results, tmp_path
):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    run(installed / "pip", "uninstall", "--yes", "everyrank", env=OUTSIDE)
    run(installed / "pip", "install", f"git+{ROOT.as_uri()}", env=OUTSIDE)
    snakemake = new_folder(installed, tmp_path)
    assert "mlp/default: train_loss" in snakemake("--cores", 2, "mlp")
    quickstart = ["--configfile", "config/quickstart.yaml"]
    assert "--device cuda" in snakemake("--cores", 2, "--profile", "gpu", "-np", *quickstart)
