import os

import pytest

# One thread, as in every rank, so that in-process references have the ranks' arithmetic.
os.environ["OMP_NUM_THREADS"] = "1"
# Or botocore, finding no credentials, would ask a cloud's metadata address for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
pytest.register_assert_rewrite("helpers")
pytest_plugins = ["grpo_lab", "training_lab"]
SHARED_LAUNCHES = ("training", "grpo_runs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests of one file, and the files that share a launch, in one process."""
    groups = {item.path: item.path.stem for item in items}
    for item in items:
        for launch in SHARED_LAUNCHES:
            if launch in item.fixturenames:
                groups[item.path] = launch
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups[item.path]))


@pytest.fixture(autouse=True)
def own_download_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERYRANK_CACHE", str(tmp_path / "cache"))
