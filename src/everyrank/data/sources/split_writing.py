"""Writes the splits of a dataset or of its folds, and the view for runs that choose."""

from pathlib import Path

import numpy as np

from everyrank.data.shards.encoding import Encoding
from everyrank.data.shards.manifest import DATASET, WITH_VALIDATION, Manifest, fold_folder
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.shards.writer import frame_hashes, write_view
from everyrank.data.sources import labels, review
from everyrank.data.sources.base import Reader
from everyrank.data.sources.reading import ReadResult
from everyrank.data.sources.sample_buffer import Transform
from everyrank.data.sources.settings import ALL, SPLITS
from everyrank.data.sources.splits import DROPPED, TEST, TRAIN, VALIDATION, Assignment
from everyrank.utils.errors import DataError
from everyrank.utils.findings import Finding, collecting, keep
from everyrank.utils.findings.splits import UNFIT_LABELS
from everyrank.utils.storage import Record, digest_of, write_record


def _keys_by_split(chosen: Assignment) -> dict[str, np.ndarray]:
    found = {name: np.flatnonzero(chosen == number) for number, name in enumerate(SPLITS)}
    return {name: keys for name, keys in found.items() if len(keys)}


class SplitWriter:
    def __init__(self, reader: Reader, reading: ReadResult, shared: Record) -> None:
        """`shared` is what the records of the dataset, its folds and their views all have."""
        self._reader, self._reading, self._shared = reader, reading, shared

    def write(self, chosen: Assignment, folder: Path) -> Record:
        """Return the dataset's record."""
        transform = self._fit(chosen)
        manifests = {
            name: self._reading.write(folder / name, keys, transform)
            for name, keys in _keys_by_split(chosen).items()
        }
        return self._finish(chosen, folder, manifests, {})

    def write_folds(self, folds: list[Assignment], folder: Path) -> Record:
        """Store the samples once. Each fold is a dataset of its own, whose splits index them."""
        reading, records, by_fold = self._reading, [], list[list[Finding]]()
        stored = np.flatnonzero(reading.splitter.as_published == TRAIN)
        reading.write(folder / ALL, stored, None)
        hashes = frame_hashes(reading.buffer.frames(stored, None, "fingerprints"))
        for fold, chosen in enumerate(folds, 1):
            place, manifests = fold_folder(folder, fold), {}
            with collecting(shown=False) as findings:
                encoding = self._encoding_of_fold(chosen)
                for name, keys in _keys_by_split(chosen).items():
                    own = np.searchsorted(stored, keys)
                    # Not that of all/: it seeds the order, which test labels must not change.
                    manifests[name] = write_view(
                        place / name, folder / ALL, own, hashes[own].tobytes(), encoding
                    )
                records.append(self._finish(chosen, place, manifests, {"fold": fold}))
            by_fold.append(findings)
            write_record(place / DATASET, "dataset", records[-1] | {"findings": findings})
        for fold, findings in enumerate(by_fold, 1):
            for finding in findings:
                if not all(finding in others for others in by_fold):
                    finding = finding | {"message": f"in fold {fold}, {finding['message']}"}
                keep([finding])
        tested = {
            f"fold {r['fold']}": r["class_counts"]["test"] for r in records if "class_counts" in r
        }
        return self._shared | {
            "fingerprint": digest_of([record["fingerprint"] for record in records]),
            "splits": {ALL: len(stored)},
            "dropped": len(reading.buffer.rows) - len(stored),
            "folds": [{key: r[key] for key in ("fingerprint", "splits")} for r in records],
            "info": reading.info,
            **({"class_counts": tested} if tested else {}),
            **self._reader.facts,
        }

    def _fit(self, chosen: Assignment) -> Transform | None:
        train = np.flatnonzero(chosen == TRAIN)
        return self._reader.fit_to_training(self._reading.buffer.sample(int(key)) for key in train)

    def _encoding_of_fold(self, chosen: Assignment) -> Record | None:
        if (transform := self._fit(chosen)) is None:
            return None
        if not isinstance(transform, Encoding):
            raise DataError(
                f"{self._reader.dataset.kind}: fits a transform to the training split, and folds "
                "share one copy of the samples. Fit it in describe_training and apply it in the "
                "task, or remove split.folds."
            )
        for key in np.flatnonzero(np.isin(chosen, (VALIDATION, TEST))).tolist():
            transform(self._reading.buffer.sample(key))  # It counts what training lacks.
        return transform.as_record()

    def _finish(
        self, chosen: Assignment, folder: Path, manifests: dict[str, Manifest], more: Record
    ) -> Record:
        reader, reading, buffer = self._reader, self._reading, self._reading.buffer
        info = reading.info | reader.describe_training(ShardDataset(folder / "train"))
        record = self._shared | more | self._describe(chosen, manifests, info) | reader.facts
        reading.report_on(reader)
        for problem in record.get("label_problems", ()):
            UNFIT_LABELS.report(problem)
        review.of_copies(reading.splitter, chosen, buffer.origins)
        review.of_splits(reading.splitter, chosen)
        review.uneven_fields(buffer.field_counts, len(buffer.rows))
        self._write_with_validation(chosen, folder, manifests, record)
        return record

    def _describe(self, chosen: Assignment, manifests: dict[str, Manifest], info: Record) -> Record:
        fingerprints = {name: manifest.fingerprint for name, manifest in manifests.items()}
        kept = chosen != DROPPED
        given = self._reading.buffer.rows["label"][kept]
        counts = labels.class_counts(info.get("classes"), given, chosen[kept])
        dataset = self._reader.dataset
        info = {key: value for key, value in info.items() if key != "positive"}
        made_from: list[object] = [fingerprints, self._reader.fingerprinted(info)]
        made_from += [dataset.positive] if dataset.positive else []  # `best_by` may depend on it.
        # All folds need the same one. Otherwise, no test label has a say.
        deciding = SPLITS if dataset.split.folds else SPLITS[:TEST]
        if positive := labels.positive_class(counts, dataset.positive, deciding):
            info["positive"] = positive
        return {
            "fingerprint": digest_of(made_from),
            "splits": {name: manifest.samples for name, manifest in manifests.items()},
            "dropped": int((~kept).sum()),
            "info": info,
            **(
                {"class_counts": counts, "label_problems": labels.problems(counts)}
                if counts
                else {}
            ),
        }

    def _write_with_validation(
        self, chosen: Assignment, folder: Path, stored: dict[str, Manifest], record: Record
    ) -> None:
        """It only indexes the shards, so its statistics are those of the whole training split."""
        cut = self._reading.splitter.for_choosing(chosen, "class_counts" in record)
        if cut is None:
            return
        view, manifests, keys = folder / WITH_VALIDATION, {}, _keys_by_split(chosen)
        for name, own in _keys_by_split(cut).items():
            source = SPLITS[chosen[own[0]]]
            positions = np.searchsorted(keys[source], own)
            content = stored[source].fingerprint.encode() + positions.astype("<i8").tobytes()
            manifests[name] = write_view(
                view / name, folder / source, positions, content, stored[source].encoding
            )
        own_record = record | self._describe(cut, manifests, record["info"])
        marks = {"has_cut_validation": True, "tests_on_validation": VALIDATION in chosen}
        write_record(view / DATASET, "dataset", own_record | marks)
