"""Makes the micro-batches of `Steps` from a user's dataset and collate function."""

from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Any

from torch.utils.data import default_collate

from everyrank.core.fingerprints import content_crc, leaves
from everyrank.core.prefetch import MicroBatch
from everyrank.core.sampler import StepRows, StepSampler
from everyrank.core.seeding import preserving_rng_state, seed_everything
from everyrank.core.transformers_state import is_from_transformers, on_global_generator
from everyrank.utils.errors import TrainingError

_PROBES_BEFORE_TRUST = 3


def _has_size(batch: Any, size: int) -> bool:
    """Whether a batch shows one entry for each sample, in a list or along some dimension."""
    if isinstance(batch, list) and len(batch) == size:
        return True
    nested = batch.values() if isinstance(batch, dict) else batch if type(batch) is tuple else ()
    if any(isinstance(part, list) and len(part) == size for part in nested):
        return True
    shapes = (getattr(leaf, "shape", ()) for _, leaf in leaves(batch))
    return any(tuple(shape[:1]) == (size,) for shape in shapes)


class DatasetReader:
    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int, sampler: StepSampler
    ) -> None:
        self._dataset, self._collate, self._seed = dataset, on_global_generator(collate), seed
        self._sampler, wrapped = sampler, getattr(collate, "data_collator", collate)
        self.may_drop = not (wrapped is default_collate or is_from_transformers(wrapped))

    def samples(self, step: StepRows, index: int) -> tuple[list[int], list[Any]]:
        positions = [step.rows[row][0].position for row in step.micro_batches[index]]
        seed_everything(self._seed, step.number, index, "prepare")
        all_at_once = getattr(self._dataset, "__getitems__", None)
        found = all_at_once(positions) if all_at_once else [self._dataset[p] for p in positions]
        return positions, found

    def read(self, step: StepRows, index: int) -> MicroBatch:
        positions, samples = self.samples(step, index)
        batch, rows = self._collate(samples), len(positions)
        is_short = self.may_drop and isinstance(samples, list) and not _has_size(batch, rows)
        if is_short and not self._only_packs:
            positions = self._kept(step, index, positions)
        return MicroBatch(index, rows, [(position, 0, 1) for position in positions], batch)

    @cached_property
    def _only_packs(self) -> bool:
        """Whether the run's first batches are short, and lack nothing. Probing all would be slow.

        It is the same batches for every rank, since `step.rows` must not depend on the ranks.
        """
        steps = map(self._sampler.step, range(1, self._sampler.steps + 1))
        places = ((step, index) for step in steps for index in range(len(step.micro_batches)))
        is_short = False
        for step, index in islice(places, _PROBES_BEFORE_TRUST):
            positions, samples = self.samples(step, index)
            if not _has_size(self._collate(samples), len(positions)):
                if self._kept(step, index, positions) != positions:
                    return False
                is_short = True
        return is_short

    def _kept(self, step: StepRows, index: int, positions: list[int]) -> list[int]:
        """Tell a collate function that drops samples from one that packs them into fewer rows.

        A sample is dropped if the batch stays the same without it, or with another in its place.
        """

        def crc_with(change: Callable[[list[Any]], list[Any]]) -> int | None:
            changed = change(self.samples(step, index)[1])
            try:
                return content_crc(self._collate(changed), from_device=True)
            except Exception:  # It has just taken the real samples, so this change mattered to it.
                return None

        crcs = [content_crc(sample) for sample in self.samples(step, index)[1]]
        whole = content_crc(self._collate(self.samples(step, index)[1]), from_device=True)

        def is_dropped(at: int) -> bool:
            if crc_with(lambda s: s[:at] + s[at + 1 :]) == whole and crcs.count(crcs[at]) == 1:
                return True
            other = next((n for n, crc in enumerate(crcs) if crc != crcs[at]), None)
            return other is not None and whole == crc_with(
                lambda s: [*s[:at], s[other], *s[at + 1 :]]
            )

        # A batch of objects that cannot be looked into has the checksum 0.
        return [position for at, position in enumerate(positions) if not (whole and is_dropped(at))]

    def check_repeatable(self, step: StepRows) -> None:
        """Read a step's first micro-batch, then its last, and then the first again."""

        def crcs(index: int) -> dict[str, int]:
            samples = self.samples(step, index)[1]
            of_samples = content_crc(samples, from_device=True)
            return {"the dataset": of_samples, "collate": content_crc(self._collate(samples), True)}

        with preserving_rng_state():
            first, _, again = map(crcs, (0, len(step.micro_batches) - 1, 0))
        if culprit := next((name for name in first if first[name] != again[name]), None):
            raise TrainingError(
                f"{culprit} gave other values for the same micro-batch a second time, so the "
                "weights would depend on the ranks. It may keep state, change its samples, or draw "
                "from a generator of its own. Use the global generators of torch, NumPy or random. "
                "To train all the same, pass check_repeatable=False."
            )
