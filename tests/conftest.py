import os

import pytest

# One thread, as in every rank, so that in-process references have the ranks' arithmetic.
os.environ["OMP_NUM_THREADS"] = "1"
pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True)
def own_download_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERYRANK_CACHE", str(tmp_path / "cache"))
