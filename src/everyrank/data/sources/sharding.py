"""One dataset of a study, from its source to its shards."""

from pathlib import Path

import numpy as np

from everyrank.data.shards.encoding import Encoding
from everyrank.data.shards.manifest import (
    DATASET,
    MANIFEST,
    differences,
    fold_folder,
    recorded_shards,
)
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.shards.writer import write_view
from everyrank.data.shards.zstd import size_and_xxh128
from everyrank.data.sources import labels, review, splits
from everyrank.data.sources.base import Reader, reader_of
from everyrank.data.sources.parts import Part, finished_parts, parts_folder
from everyrank.data.sources.reading import ReadResult, read_part, read_source
from everyrank.data.sources.settings import ALL, SPLITS, DatasetKind
from everyrank.utils.errors import DataError, bullets
from everyrank.utils.findings import Finding, collecting, keep
from everyrank.utils.findings.splits import SPLIT, UNFIT_LABELS
from everyrank.utils.progress import echo
from everyrank.utils.storage import (
    Record,
    digest_of,
    remove_folder,
    replacing_folder,
    scratch_folder,
    write_record,
)


def write_dataset(dataset: DatasetKind, folder: Path, digest: str = "", cores: int = 1) -> Record:
    """Shard a source into `folder`. What is there stays until its replacement is complete.

    If jobs have read all of its parts, those are joined. The shards are the same.
    """
    # A lone manifest is what an audit of existing shards leaves, before `repack` is turned on.
    if not (folder / DATASET).exists() and any(p.name != MANIFEST for p in folder.glob("*")):
        raise DataError(f"{folder}: holds files that everyrank did not write. Move them away.")
    _compare_with_audit(dataset, folder / MANIFEST)
    reader = reader_of(dataset)
    reader.cores = cores
    with (
        scratch_folder(folder.with_name(f".{folder.name}.scratch")) as scratch,
        replacing_folder(folder) as fresh,
        collecting(folder.name, dataset.allow) as findings,
        read_source(reader, scratch, folder.name, parts=finished_parts(folder, digest)) as reading,
    ):
        assignments = reading.divide()
        shared = {
            "digest": digest,
            "settings": dataset.model_dump(mode="json"),
            "found": reading.found,
            "rejected": [entry.as_record() for entry in reading.buffer.rejected],
        }
        if dataset.split.folds:
            record = _write_folds(reader, reading, assignments, fresh, shared)
        else:
            record = shared | _write_splits(reader, reading, assignments[0], fresh)
        if dataset.split.stratify and not reading.keeps_own_split:
            record["largest_unit"] = _largest_unit(reading)
        reading.report_skipped()
        record["findings"] = findings
        reading.buffer.origins.write(fresh)
        write_record(fresh / DATASET, "dataset", record)
    remove_folder(parts_folder(folder))
    _announce(folder.name, record)
    return record


def write_part(dataset: DatasetKind, folder: Path, digest: str, part: Part, cores: int) -> None:
    """Read a part of a source, for the job that will write its shards into `folder`."""
    if not dataset.is_read_in_parts:
        raise DataError(f"{dataset.source}: only files of text are read in parts. Shard it whole.")
    reader, place = reader_of(dataset), part.folder(folder, digest)
    reader.cores, reader.part, name = cores, part, f"{folder.name}, part {part}"
    with (
        scratch_folder(place.with_name(f".{part}.scratch")) as scratch,
        replacing_folder(place) as fresh,
        collecting(name, dataset.allow),  # The job that joins the parts finds and stores the same.
    ):
        echo(f"{name}: {read_part(reader, scratch, fresh, name):,} found")


def _write_splits(
    reader: Reader,
    reading: ReadResult,
    chosen: splits.Assignment,
    folder: Path,
    view_of: Path | None = None,
) -> Record:
    """Fit the reader to the training split, write all splits, and return their record."""
    buffer, manifests = reading.buffer, {}
    train = np.flatnonzero(chosen == splits.TRAIN)
    transform = reader.fit_to_training(buffer.sample(int(key)) for key in train)
    encoding = transform if isinstance(transform, Encoding) else None
    if view_of and transform and not encoding:
        raise DataError(
            f"{reader.dataset.kind}: fits a transform to the training split, and folds share one "
            "copy of the samples. Fit it in describe_training and apply it in the task, or remove "
            "split.folds."
        )
    fitted = encoding.as_record() if encoding else None
    for number in np.unique(chosen):
        name, keys = SPLITS[number], np.flatnonzero(chosen == number)
        if view_of is None:
            manifests[name] = reading.write(folder / name, keys, transform)
            continue
        manifests[name] = write_view(folder / name, view_of, keys, fitted)
        if encoding and name != "train":
            for key in keys.tolist():  # So that it counts the categories that training lacks.
                encoding(buffer.sample(key))
    info = reading.info | reader.describe_training(ShardDataset(folder / "train"))
    fingerprints = {name: manifest.fingerprint for name, manifest in manifests.items()}
    counts = labels.class_counts(info.get("classes"), buffer.rows["label"], chosen)
    label_problems = labels.problems(counts)
    reading.report_on(reader)
    for problem in label_problems:
        UNFIT_LABELS.report(problem)
    for line in review.of_splits(reading.dataset.split, buffer.rows, buffer.split_keys, chosen):
        SPLIT.report(line)
    review.uneven_fields(buffer.field_counts, len(buffer.rows))
    return {
        "fingerprint": digest_of([fingerprints, reader.fingerprinted(info)]),
        "splits": {name: manifest.samples for name, manifest in manifests.items()},
        "info": info,
        **({"class_counts": counts, "label_problems": label_problems} if counts else {}),
        **reader.facts,
    }


def _write_folds(
    reader: Reader,
    reading: ReadResult,
    folds: list[splits.Assignment],
    folder: Path,
    shared: Record,
) -> Record:
    """Store the samples once. Each fold is a dataset of its own, whose splits index them."""
    whole = reading.write(folder / ALL, np.arange(len(reading.buffer.rows)), None)
    records, by_fold = [], list[list[Finding]]()
    for fold, chosen in enumerate(folds, 1):
        place = fold_folder(folder, fold)
        with collecting(shown=False) as findings:
            records.append(_write_splits(reader, reading, chosen, place, folder / ALL))
        by_fold.append(findings)
        own = {"fold": fold, "findings": findings}
        write_record(place / DATASET, "dataset", shared | own | records[-1])
    for fold, findings in enumerate(by_fold, 1):
        for finding in findings:
            if not all(finding in others for others in by_fold):
                finding = finding | {"message": f"in fold {fold}, {finding['message']}"}
            keep([finding])
    tested = {
        f"fold {n}": r["class_counts"]["test"]
        for n, r in enumerate(records, 1)
        if "class_counts" in r
    }
    return shared | {
        "fingerprint": digest_of([record["fingerprint"] for record in records]),
        "splits": {ALL: whole.samples},
        "folds": [{key: record[key] for key in ("fingerprint", "splits")} for record in records],
        "info": reading.info,
        **({"class_counts": tested} if tested else {}),
        **reader.facts,
    }


def _largest_unit(reading: ReadResult) -> int:
    buffer = reading.buffer
    identities = splits.identities_of(buffer.rows, buffer.split_keys, reading.dataset.split)
    return int(np.unique(identities, return_counts=True)[1].max())


def _announce(name: str, record: Record) -> None:
    def parts(counts: dict[str, int]) -> str:
        return " + ".join(f"{count:,} {split}" for split, count in counts.items())

    if "class_counts" in record:
        echo(f"{name}: {labels.as_table(record['class_counts'])}")
    for fold, own in enumerate(record.get("folds", ()), 1):
        echo(f"{name}: fold {fold}: {parts(own['splits'])}")
    kept = (
        f"{record['splits'][ALL]:,} in each fold" if "folds" in record else parts(record["splits"])
    )
    echo(f"{name}: {record['found']:,} found = {kept} + {len(record['rejected']):,} rejected")


def _compare_with_audit(dataset: DatasetKind, manifest: Path) -> None:
    if not (held := recorded_shards(manifest)):
        return
    shards = dataset.existing_shards().items()
    found = {name: size_and_xxh128(path) for name, path in shards if path.exists()}
    if faults := differences(held, found):
        raise DataError(
            f"{dataset.source}: has changed since its audit:"
            f"{bullets(f'{name}: {fault}' for name, fault in faults.items())}\n"
            f"Restore what is named from a copy. If the change is intended, delete {manifest}."
        )
