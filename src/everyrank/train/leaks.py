"""Finds the held-out samples that a run, or any run that it builds on, was trained on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from everyrank.data.mixtures import Split, parts_of
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.duplicates import Mask, SampleHashes
from everyrank.study.run_folder import TRAINED_ON, RunFolder
from everyrank.train.epochs import chosen_samples
from everyrank.utils.findings.training import TOO_FEW_UNSEEN, TRAINED_ON_LEFT_OUT, TRAINING_UNKNOWN

_FEWEST_UNSEEN, _SMALLEST_SHARE_UNSEEN = 20, 0.05
Seen = dict[str, Mask]
"""For each dataset of a held-out split, which of its samples were trained on."""


def hashes_of(split: ShardDataset) -> SampleHashes | None:
    of_dataset = SampleHashes.read(split.dataset_folder)
    return of_dataset and of_dataset[split.index["key"]]


@dataclass(frozen=True)
class Trained:
    """The samples of one training split."""

    run: str
    fingerprint: str
    hashes: SampleHashes


def trained_on(run: str, train: Split, most: int | None, weights: list[Path]) -> list[Trained]:
    """`weights` are those that it builds on. Nobody can tell what a model from elsewhere saw."""
    own = [
        Trained(run, part.manifest.fingerprint, hashes[chosen_samples(part, most)])
        for part in parts_of(train).values()
        if (hashes := hashes_of(part))
    ]
    earlier = filter(None, (RunFolder.holding(path.parent) for path in weights))
    return own + [trained for folder in earlier for trained in read(folder.path)]


def write(trained: list[Trained], folder: Path) -> None:
    arrays = {
        f"{number}/{name}": value
        for number, one in enumerate(trained)
        for name, value in vars(one.hashes).items()
        if name != "groups"
    }
    names = [(one.run, one.fingerprint) for one in trained]
    np.savez(folder / TRAINED_ON, names=np.array(names, str), **arrays)


def read(folder: Path) -> list[Trained]:
    if not (folder / TRAINED_ON).exists():
        TRAINING_UNKNOWN.report(
            f"{folder} has no {TRAINED_ON}, so the scores may be of samples that it trained on. "
            "Run the pipeline of its study once, which adds that file."
        )
        return []
    with np.load(folder / TRAINED_ON) as stored:

        def hashes(n: int) -> SampleHashes:
            identities, contents = stored[f"{n}/identities"], stored[f"{n}/contents"]
            return SampleHashes(identities, contents, contents[:0], float(stored[f"{n}/chance"]))

        names = enumerate(stored["names"].tolist())
        return [Trained(run, fingerprint, hashes(n)) for n, (run, fingerprint) in names]


def seen_in(name: str, held_out: Split, trained: list[Trained], train: Split | None = None) -> Seen:
    """`train` is the split's own counterpart, from which sharding has already kept it apart."""
    own = {key: part.manifest.fingerprint for key, part in parts_of(train).items()} if train else {}
    seen = Seen()
    for dataset, part in parts_of(held_out).items():
        others = [one for one in trained if one.fingerprint != own.get(dataset)]
        if not others or (hashes := hashes_of(part)) is None:
            continue
        found = [(one.run, hashes.are_among(one.hashes)) for one in others]
        if runs := list(dict.fromkeys(run for run, mask in found if mask.any())):
            seen[dataset] = np.any([mask for _, mask in found], axis=0)
            _account_for(seen[dataset], f"{name} samples" + f" of {dataset}" * bool(dataset), runs)
    return seen


def _account_for(seen: Mask, what: str, runs: list[str]) -> None:
    total, left = len(seen), int((~seen).sum())
    found = f"{' and '.join(runs)} trained on {total - left:,} of the {total:,} {what}"
    if left < max(min(_FEWEST_UNSEEN, total / 2), _SMALLEST_SHARE_UNSEEN * total):
        TOO_FEW_UNSEEN.report(
            f"{found}, which leaves too few to score. Give the datasets the same split, or score "
            "on other data."
        )
    TRAINED_ON_LEFT_OUT.report(f"{found}, so the scores are of the other {left:,}.")
