"""A rule declares only a stamp, so Snakemake cannot see that its real output is gone or damaged."""

from everyrank.shards.manifest import DATASET, MANIFEST, Manifest, differences
from everyrank.sources.listing import existing_shards
from everyrank.storage import read_record
from everyrank.study.digests import Digests
from everyrank.study.layout import Layout
from everyrank.study.schema import Study


def withdraw_stale_stamps(study: Study, digests: Digests) -> None:
    layout = study.layout
    made = {("train", run.experiment, run.name): run.folder / "result.json" for run in study.runs}
    made |= {("generate", run.experiment, run.name): run.folder / "samples" for run in study.runs}
    stale: list[tuple[str, ...]] = [job for job, path in made.items() if not path.exists()]
    for name in study.datasets:
        if not (layout.data(name) / DATASET).exists():
            stale.append(("shard", name))
        if not layout.audit(name).exists() or _shards_have_changed(layout, name, digests):
            stale.append(("audit", name))
    for job in stale:
        layout.stamp(*job).unlink(missing_ok=True)


def _shards_have_changed(layout: Layout, dataset: str, digests: Digests) -> bool:
    """Only the shards that were touched since the audit are read."""
    folder, stamp = layout.data(dataset), layout.stamp("audit", dataset)
    if not (stamp.exists() and (folder / DATASET).exists()):
        return False
    for split in read_record(folder / DATASET, "dataset")["splits"]:
        if not (folder / split / MANIFEST).exists():
            return True
        audited, found = Manifest.read(folder / split).files, {}
        for name, path in existing_shards(folder / split).items():
            untouched = name in audited and path.stat().st_ctime <= stamp.stat().st_mtime
            sha256 = audited[name][1] if untouched else digests.checksum(path)
            found[name] = (path.stat().st_size, sha256)
        if differences(audited, found):
            return True
    return False
