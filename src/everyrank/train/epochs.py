"""Lays out the rows of a run's epochs: of one dataset, of a mixture, or with balanced classes."""

from functools import partial

import numpy as np

from everyrank.core.mixture import Mixture, Source
from everyrank.core.order import first_of_permutation
from everyrank.core.rows import Positions, Rows, WholeSamples
from everyrank.core.sampler import SampleEpochs
from everyrank.data.arrays import stored_arrays
from everyrank.data.mixtures import Split, parts_of
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.tokens.reader import TokenDataset
from everyrank.tasks.base import Task
from everyrank.tasks.mixture import MixturePlan, Pool
from everyrank.tasks.specialized import PackedTask
from everyrank.utils.errors import DataError

_FEW_LABELS = 10_000


def chosen_samples(split: ShardDataset, most: int | None) -> Positions:
    if most is None:
        return np.arange(len(split))
    return np.sort(first_of_permutation(len(split), most, split.manifest.fingerprint, "subset"))


def sample_lengths(task: Task, split: ShardDataset, positions: Positions) -> Positions:
    if isinstance(task, PackedTask):
        return task.sample_lengths(split, positions)
    return split.index["length"][positions].astype("int64")


def build_rows(task: Task, split: ShardDataset, order: Positions, training: bool) -> Rows:
    if isinstance(task, PackedTask):
        return task.rows_of_split(split, order, training)
    return WholeSamples(order, sample_lengths(task, split, order))


class SplitEpochs(SampleEpochs):
    """Of a training split, or of the samples of one class in it."""

    def __init__(
        self, task: Task, split: ShardDataset, of_class: tuple[int, Positions] | None = None
    ) -> None:
        self._task, self._split, settings = task, split, task.settings
        key = (split.manifest.fingerprint, settings.seed)
        if of_class:
            super().__init__(lambda: of_class[1], (*key, "class", of_class[0]))
        else:
            super().__init__(partial(chosen_samples, split, settings.max_samples), key)

    def lengths(self, samples: Positions) -> Positions:
        return sample_lengths(self._task, self._split, samples)

    def build_rows(self, epoch: int) -> Rows:
        def build() -> Rows:
            return build_rows(self._task, self._split, self.order(epoch), training=True)

        if isinstance(self._split, TokenDataset):
            key = [self._shuffle_key, self._task.settings.max_samples, epoch]
            return self._split.stored_rows(key, build)
        return build()


def _labels(split: ShardDataset) -> Positions:
    """The index has no labels. So that only one process reads a large split, they are stored."""

    def read() -> list[Positions]:
        return [np.fromiter((int(sample["label"]) for sample in split), np.int64, len(split))]

    if len(split) <= _FEW_LABELS:
        return read()[0]
    path = split.folder.parent / "labels" / split.manifest.fingerprint[:16]
    return stored_arrays([path], read)[0].read(0, len(split))


def _by_class(task: Task, name: str, split: ShardDataset) -> dict[str, SplitEpochs]:
    classes = task.info.get("classes")
    label = np.asarray(split[0].get("label"))
    if not classes or label.ndim or label.dtype.kind not in "iu":
        raise DataError(
            f"{name}: balance needs classes, and a class's number in each sample's label. Remove "
            "balance, or give the classes as datasets of a mixture."
        )
    samples = chosen_samples(split, task.settings.max_samples)
    labels = _labels(split)[samples]
    present, counts = np.unique(labels, return_counts=True)
    members = np.split(samples[np.argsort(labels, kind="stable")], counts.cumsum()[:-1])
    names = dict(enumerate(map(str, classes)))
    return {
        names.get(number, str(number)): SplitEpochs(task, split, (number, own))
        for number, own in zip(present.tolist(), members, strict=True)
    }


def mixture_of(task: Task, split: Split) -> tuple[Mixture, MixturePlan]:
    settings, first_position = task.settings, 0
    sources, pools = [], []
    for name, part in zip(settings.dataset_names, parts_of(split).values(), strict=True):
        own = _by_class(task, name, part) if settings.balance else {None: SplitEpochs(task, part)}
        for label, epochs in own.items():
            sources.append(Source(epochs, len(epochs.rows(1)), first_position))
            pools.append(Pool(name, label, sources[-1].rows))
        first_position += len(part)
    plan = MixturePlan(settings, pools)
    return Mixture(sources, plan.shares, plan.steps_per_epoch * settings.global_batch), plan
