"""Decides which stored records are current for a study, from the results folder alone."""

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
from everyrank.study.provenance import Provenance, Recipe, starting_point
from everyrank.study.run_folder import ALSO_TESTED, OTHER_WEIGHTS, RunFolder
from everyrank.study.schema import Run, Study
from everyrank.study.stored_work import StoredWork
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils.storage import Record, digest_of, record_if_any

FOLLOW_UP = "follow_up.json"


def code_of(settings: Experiment) -> list[str]:
    """Return references to the code that a run executes: the loop, its strategy and its task."""
    return ["everyrank.train.job", settings.strategy_reference, *settings.code()]


def split_to_test_on(dataset: DatasetKind) -> str | None:
    """A dataset in `also_test_on` is cut by ratio only if the study gives it a `split`."""
    return "test" if "split" in dataset.model_fields_set else None


class StudyState:
    """Each method returns a record if it is current, and else None. Answers are remembered."""

    def __init__(self, study: Study) -> None:
        self.study, self.digests = study, Digests(study)
        self.dataset, self.audit = cache(self._dataset), cache(self._audit)
        self._results: dict[str, Record | None] = {}

    def _dataset(self, name: str) -> Record | None:
        folder = self.study.layout.data(name)
        record = record_if_any(folder / DATASET, "dataset")
        return record if record and record["digest"] == self.digests.dataset(name) else None

    def _audit(self, name: str) -> Record | None:
        record = record_if_any(self.study.layout.audit(name), "audit")
        if record is None or record["digest"] != self.digests.audit(name):
            return None
        passed = all(check["passed"] for check in record["checks"])
        return None if passed and self._shards_changed_since_audit(name) else record

    def _shards_changed_since_audit(self, name: str) -> bool:
        """Only the shards that were touched since the audit are read."""
        folder, stored = self.study.layout.data(name), self.dataset(name)
        if self.study.datasets[name].is_read_in_place:
            return not (folder / MANIFEST).exists()
        if stored is None:
            return True
        audited_at = self.study.layout.audit(name).stat().st_mtime
        splits = [folder / split for split in stored["splits"]]
        for fold, own in enumerate(stored.get("folds", ()), 1):
            splits += [fold_folder(folder, fold) / split for split in own["splits"]]
        if not all(map(self._has_its_index, splits)):
            return True
        for split in stored["splits"]:
            listed, found = Manifest.read(folder / split).files, {}
            for shard, path in existing_shards(folder / split).items():
                untouched = shard in listed and path.stat().st_ctime <= audited_at
                sha256 = listed[shard][1] if untouched else self.digests.checksum(path)
                found[shard] = (path.stat().st_size, sha256)
            if differences(listed, found):
                return True
        return False

    def _has_its_index(self, split: Path) -> bool:
        if not (split / MANIFEST).exists():
            return False
        return self.digests.content(split / INDEX) == Manifest.read(split).index_sha256

    def recipe(self, run: Run) -> Recipe:
        settings = run.settings
        inputs = {str(path): self.digests.content(path) for path in settings.inputs}
        return Recipe.of(settings, self.digests.code(*code_of(settings)), inputs)

    def stored_work(self, run: Run) -> StoredWork:
        return StoredWork(RunFolder(run.folder), run.settings, self.recipe(run))

    def provenance(self, run: Run) -> Provenance | None:
        """None while the shards, or the run that this one starts from, have yet to be made."""
        settings, earlier = run.settings, self.study.starting_run(run)
        stored = {name: found for name in settings.dataset_names if (found := self.dataset(name))}
        if len(stored) < len(settings.dataset_names) or (earlier and self.result(earlier) is None):
            return None
        start = starting_point(
            run.settings, self.study.starting_weights(run), self.digests.checksum
        )
        revisions = pins.pinned(self.study.layout.pins, run.settings)
        if settings.fold:
            stored = {name: own["folds"][settings.fold - 1] for name, own in stored.items()}
        return Provenance(
            self.recipe(run), fingerprint_of(settings.dataset, stored), start, revisions
        )

    def result(self, run: Run) -> Record | None:
        if run.label not in self._results:
            self._results[run.label] = self._result(run)
        return self._results[run.label]

    def _result(self, run: Run) -> Record | None:
        folder = RunFolder(run.folder)
        result = folder.result()
        if result is None or (provenance := self.provenance(run)) is None:
            return None
        if not provenance.has_materials_of(result):
            return None
        work = StoredWork(folder, run.settings, provenance.recipe)
        if work.changes_since(result):
            if (use := work.kept_use(result)) is None:
                return None
            result |= {"kept": [*result.get("kept", []), use]}
        return None if folder.damaged_files(result, self.digests.checksum) else result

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
        parts = [result["digest"], result["weights_sha256"], run.settings.max_test_samples]
        parts += [path.exists() and self.digests.checksum(path) for path in others]
        parts += [self.digests.dataset(dataset), split_to_test_on(self.study.datasets[dataset])]
        return digest_of(
            [parts, self.digests.code("everyrank.inference.scoring", *run.settings.code())]
        )

    def further_test(self, run: Run, dataset: str) -> Record | None:
        """Return a run's scores on one of the datasets in its `also_test_on`."""
        record = record_if_any(run.folder / ALSO_TESTED / f"{dataset}.json", "follow-up")
        is_current = record and record["digest"] == self.further_test_digest(run, dataset)
        return record if is_current else None
