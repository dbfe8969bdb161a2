"""Decides which stored records are current for a study, from the results folder alone."""

import json
from functools import cache
from pathlib import Path

from everyrank.data.mixtures import fingerprint_of
from everyrank.data.shards.manifest import (
    DATASET,
    INDEX,
    MANIFEST,
    Manifest,
    differences,
    fold_folder,
)
from everyrank.data.sources.listing import existing_shards
from everyrank.data.sources.settings import DatasetKind
from everyrank.study import pins
from everyrank.study.digests import Digests
from everyrank.study.layout import KEY_LENGTH
from everyrank.study.provenance import Provenance, RunConfig, starting_point
from everyrank.study.run_folder import ALSO_TESTED, OTHER_WEIGHTS, RunFolder
from everyrank.study.saved_run import SavedRun
from everyrank.study.schema import Run, Study, other_weights
from everyrank.tasks.settings import WEIGHTS
from everyrank.utils.errors import DataError
from everyrank.utils.installation import version
from everyrank.utils.storage import Record, digest_of, read_record, record_if_any

FOLLOW_UP = "follow_up.json"


def split_to_test_on(dataset: DatasetKind) -> str | None:
    """A dataset in `also_test_on` is cut by ratio only if the study gives it a `split`."""
    return "test" if "split" in dataset.model_fields_set and not dataset.split.folds else None


class StudyState:
    """Each method returns a record if it is current, and else None. Answers are remembered."""

    def __init__(self, study: Study) -> None:
        self.study, self.digests = study, Digests(study)
        self.dataset, self.audit = cache(self._dataset), cache(self._audit)
        self._record = cache(lambda folder: read_record(folder / DATASET, "dataset"))
        self._results: dict[tuple[str, Path], Record | None] = {}

    def forget(self, run: Run | None = None) -> None:
        """After a job has written something. Sources and code count as they did."""
        if run:
            self._results.pop((run.label, run.folder), None)
        else:
            self.dataset.cache_clear()
            self.audit.cache_clear()
            self._record.cache_clear()

    def data(self, name: str) -> Path:
        """Return the folder of a dataset's current shards, whether or not they are written."""
        layout = self.study.layout
        if self.study.datasets[name].is_read_in_place:
            return layout.data(name)  # Its manifest has to outlast a change of the source.
        return layout.stored_data(name, self.digests.dataset(name)[:KEY_LENGTH])

    def folder_of(self, run: Run, name: str) -> Path:
        """Return the folder that has a run's splits of one of its datasets."""
        return run.view_of(self.data(name))

    def data_of(self, run: Run) -> Path:
        """As `Study.data_of`, in the store. A mixture has a folder of links there."""
        folders = [self.data(name) for name in run.settings.dataset_names]
        if not run.settings.is_mixture:
            return self.study.data_of(run, folders[0].parent)
        key = digest_of([folder.parts[-2:] for folder in folders])[:KEY_LENGTH]
        return self.study.data_of(run, self.study.layout.store / "mixtures" / key)

    def unsharded(self, name: str) -> DataError:
        folder = self.study.layout.data(name)
        return DataError(
            f"{folder}: is missing, or older than its source or settings. Shard it again."
        )

    def dataset_in(self, name: str, folder: Path) -> Record | None:
        record = record_if_any(folder / DATASET, "dataset")
        return record if record and record["digest"] == self.digests.dataset(name) else None

    def _dataset(self, name: str) -> Record | None:
        return self.dataset_in(name, self.data(name))

    def shows_shards(self, name: str) -> bool:
        return bool(self.dataset_in(name, self.study.layout.data(name)))

    def _audit(self, name: str) -> Record | None:
        return self.audit_in(name, self.study.layout.audit(name))

    def audit_in(self, name: str, path: Path) -> Record | None:
        record = record_if_any(path, "audit")
        if record is None or record["digest"] != self.digests.audit(name):
            return None
        passed = all(check["passed"] for check in record["checks"])
        return None if passed and self.shards_changed(name, path.stat().st_mtime) else record

    def shards_changed(self, name: str, since: float = 0) -> bool:
        """Whether they differ from their manifests. Only those touched since then are read."""
        folder, stored = self.data(name), self.dataset(name)
        if self.study.datasets[name].is_read_in_place:
            return not (folder / MANIFEST).exists()
        if stored is None:
            return True
        splits = [folder / split for split in stored["splits"]]
        for fold, own in enumerate(stored.get("folds", ()), 1):
            splits += [fold_folder(folder, fold) / split for split in own["splits"]]
        if not all(map(self._has_its_index, splits)):
            return True
        for split in stored["splits"]:
            listed, found = Manifest.read(folder / split).files, {}
            for shard, path in existing_shards(folder / split).items():
                untouched = shard in listed and path.stat().st_ctime <= since
                sha256 = listed[shard][1] if untouched else self.digests.checksum(path)
                found[shard] = (path.stat().st_size, sha256)
            if differences(listed, found):
                return True
        return False

    def _has_its_index(self, split: Path) -> bool:
        if not (split / MANIFEST).exists():
            return False
        return self.digests.content(split / INDEX) == Manifest.read(split).index_sha256

    def config(self, run: Run) -> RunConfig:
        settings = run.settings
        inputs = {str(path): self.digests.content(path) for path in settings.inputs}
        return RunConfig.of(settings, self.digests.code(*settings.code()), inputs)

    def saved_run(self, run: Run) -> SavedRun:
        return SavedRun(RunFolder(run.folder), run.settings, self.config(run))

    def _weights_named(self, run: Run, wanted: Path) -> Path:
        """As `Study.weights_named`, in the store."""
        earlier = self.study.run_named(run, wanted)
        if stored := earlier and self.stored(earlier):
            return stored.path / other_weights(wanted) / WEIGHTS
        return self.study.weights_named(run, wanted)

    def starting_weights(self, run: Run) -> Path | None:
        return run.settings.init_from and self._weights_named(run, run.settings.init_from)

    def used_weights(self, run: Run) -> dict[str, Path]:
        return {name: self._weights_named(run, path) for name, path in run.settings.uses.items()}

    def provenance(self, run: Run) -> Provenance | None:
        """None while the shards, or the runs that this one builds on, have yet to be made."""
        settings, earlier = run.settings, self.study.earlier_runs(run)
        names = settings.dataset_names
        if not (all(map(self.dataset, names)) and all(map(self.stored, earlier))):
            return None
        stored = {name: self._record(self.folder_of(run, name)) for name in names}
        return Provenance(
            self.config(run),
            fingerprint_of(settings.dataset, stored),
            starting_point(settings, self.starting_weights(run), self.digests.checksum),
            pins.pinned(self.study.layout.pins, settings),
            [self.digests.dataset(name) for name in names],
            {name: self.digests.checksum(path) for name, path in self.used_weights(run).items()},
        )

    def result(self, run: Run) -> Record | None:
        """Return the one that the run's folder shows."""
        return self.result_in(run, run.folder)

    def stored(self, run: Run) -> RunFolder | None:
        """Return a folder with the run's current result, whether or not that is shown."""
        places = (*RunFolder(run.folder).stored(), RunFolder(run.folder))
        return next((place for place in places if self.result_in(run, place.path)), None)

    def result_in(self, run: Run, folder: Path) -> Record | None:
        if (run.label, folder) not in self._results:
            self._results[run.label, folder] = self._result(run, RunFolder(folder))
        return self._results[run.label, folder]

    def _result(self, run: Run, folder: RunFolder) -> Record | None:
        result = folder.result()
        if result is None or (provenance := self.provenance(run)) is None:
            return None
        is_of_these = result.get("shards") == provenance.shards
        if not (is_of_these and provenance.has_data_and_initial_weights_of(result)):
            return None
        saved = SavedRun(RunFolder(run.folder), run.settings, provenance.config)
        if result["digest"] != provenance.digest and saved.changes_since(result):
            if (use := saved.kept_use(result)) is None:
                return None
            result |= {"kept": [*result.get("kept", []), use]}
        return None if folder.damaged_files(result, self.digests.checksum) else result

    def what_is_shown(self) -> Record:
        """Return all that the report has to follow, beside the files that its rule waits for."""
        study = self.study
        panels = {run.settings.panels_reference() for run in study.runs} - {None}
        code = self.digests.code(*sorted(map(str, panels)))
        results = {run.label: self.result(run) for run in study.runs}
        return {
            "study": digest_of([json.dumps(study.document, default=str), code, version()]),
            "data": {
                name: self.shows_shards(name) and self.data(name).parent.name
                for name in study.datasets
            },
            "audits": {name: digest_of(self.audit(name)) for name in study.datasets},
            "runs": {
                label: result
                and [result["weights_sha256"], result.get("time"), len(result.get("kept", ()))]
                for label, result in results.items()
            },
        }

    def refuse_earlier_release(self) -> None:
        """A report would leave all of its runs out, and replace the tables that have them."""
        for name in self.study.datasets:
            record = record_if_any(self.study.layout.data(name) / DATASET, "dataset")
            if record and record["version"] == 1:
                raise DataError(
                    f"{self.study.layout.root}: is of an earlier release, and keeps its report. "
                    "Run the pipeline once, which takes over the finished runs."
                )

    def noted_as_shown(self) -> Record | None:
        return (record_if_any(self.study.layout.current, "current") or {}).get("shown")

    def follow_up_digest(self, run: Run, name: str) -> str | None:
        if (result := self.result(run)) is None:
            return None
        settings = run.settings
        job, model = settings.follow_ups()[name], settings.model_dump(mode="json")["model"]
        parts = [result["weights_sha256"], [model[key] for key in settings.follow_up_keys]]
        parts += [self.digests.content(path) for path in job.inputs]
        return digest_of([parts, self.digests.code(settings.locate(job.function))])

    def follow_up(self, run: Run, name: str) -> Record | None:
        folder = run.folder / run.settings.follow_ups()[name].folder
        record = record_if_any(folder / FOLLOW_UP, "follow-up")
        return record if record and record["digest"] == self.follow_up_digest(run, name) else None

    def further_test_digest(self, run: Run, dataset: str) -> str | None:
        if (result := self.result(run)) is None:
            return None
        others = [run.folder / name / WEIGHTS for name in OTHER_WEIGHTS]
        parts = [
            result["digest"],
            result["weights_sha256"],
            result["shards"],
            run.settings.max_test_samples,
        ]
        parts += [path.exists() and self.digests.checksum(path) for path in others]
        parts += [self.digests.dataset(dataset), split_to_test_on(self.study.datasets[dataset])]
        return digest_of([parts, self.digests.code(*run.settings.code())])

    def further_test(self, run: Run, dataset: str) -> Record | None:
        """Return a run's scores on one of the datasets in its `also_test_on`."""
        record = record_if_any(run.folder / ALSO_TESTED / f"{dataset}.json", "follow-up")
        is_current = record and record["digest"] == self.further_test_digest(run, dataset)
        return record if is_current else None
