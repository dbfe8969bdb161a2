"""What a run is made from. Its result and its checkpoints record this, and are judged by it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from everyrank.tasks.settings import Experiment
from everyrank.utils import migrations
from everyrank.utils.installation import version
from everyrank.utils.marks import FixedForRun, NotInKey, SameBits, marked
from everyrank.utils.settings import flattened
from everyrank.utils.storage import Record, differences, digest_of


def starting_point(
    settings: Experiment, weights: Path | None, checksum: Callable[[Path], str]
) -> str | None:
    """Hash the files that a run's initial weights come from, if there are any."""
    files = [*settings.starting_files(), *([weights] if weights else [])]
    return digest_of([checksum(path) for path in files if path.exists()]) if files else None


def _is_below(key: str, others: set[str]) -> bool:
    """Whether a dotted key is one of the others, or lies inside one."""
    return key in others or ("." in key and _is_below(key.rpartition(".")[0], others))


def _is_ours(module: str) -> bool:
    return module.startswith("everyrank/")


def _without(values: Record, keys: set[str]) -> Record:
    return {key: value for key, value in values.items() if not _is_below(key, keys)}


def _deciding(values: Record, settings: Experiment) -> Record:
    """Return, by dotted key, those of an experiment's values that its result depends on."""
    of_follow_ups = {f"model.{key}" for key in settings.follow_up_keys}
    return _without(flattened(values), marked(settings, NotInKey) | of_follow_ups)


@dataclass(frozen=True)
class RunConfig:
    """The part that a user edits, and that `everyrank keep` can declare to be unchanged."""

    settings: Record
    code: dict[str, str]
    inputs: dict[str, str]
    results_version: int
    same_bits: frozenset[str]

    @classmethod
    def of(cls, settings: Experiment, code: dict[str, str], inputs: dict[str, str]) -> "RunConfig":
        values = _deciding(settings.model_dump(mode="json"), settings)
        free = frozenset(marked(settings, SameBits))
        return cls(values, code, inputs, settings.results_version, free)

    @classmethod
    def recorded(cls, record: Record, settings: Experiment) -> "RunConfig":
        """Return the config of a result or a checkpoint of any release, in today's terms."""
        record = migrations.run_record(record)
        values = _deciding(migrations.with_new_keys(record["settings"], settings), settings)
        free = frozenset(marked(settings, SameBits))
        return cls(values, record["code"], record["inputs"], record["results_version"], free)

    def as_record(self, settings: Experiment) -> Record:
        return {
            "settings": settings.model_dump(mode="json"),
            "code": self.code,
            "inputs": self.inputs,
            "results_version": self.results_version,
        }

    def to_resume(self) -> "RunConfig":
        """Return the part that has to stay the same for a checkpoint to be resumed."""
        return replace(self, settings=_without(self.settings, set(self.same_bits)))

    @property
    def digest(self) -> str:
        return digest_of([self.settings, self.code, self.inputs, self.results_version])

    @property
    def resume_digest(self) -> str:
        return self.to_resume().digest

    def bars_resuming(self, then: "RunConfig", settings: Experiment) -> list[str]:
        """Return the changed keys that fix the order of samples or the optimizer's state."""
        fixed = marked(settings, FixedForRun)
        fixed |= {f"model.{key}" for key in settings.keys_that_lay_out_rows}
        keys = sorted(key for key in self.settings | then.settings if _is_below(key, fixed))
        return [key for key in keys if self.settings.get(key) != then.settings.get(key)]

    def edits_since(self, then: "RunConfig") -> list[str]:
        def changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
            return sorted(key for key in before | now if before.get(key) != now.get(key))

        code = changed(then.code, self.code)
        if not all(any(map(_is_ours, config.code)) for config in (self, then)):
            code = [name for name in code if not _is_ours(name)]  # A wheel's count by version.
        has_new_results = then.results_version != self.results_version
        return [
            *differences(then.settings, self.settings),
            *(["what this release of everyrank computes for the task"] if has_new_results else []),
            *(f"the code of {name}" for name in code),
            *(f"the input {name}" for name in changed(then.inputs, self.inputs)),
        ]


@dataclass(frozen=True)
class Provenance:
    config: RunConfig
    data_fingerprint: str
    starting_point: str | None
    revisions: dict[str, str]
    """The commit of each Hugging Face model."""
    shards: list[str] = field(default_factory=list)
    """The datasets' digests. Equal samples may come from other files, which predictions name."""
    used: dict[str, str] = field(default_factory=dict)
    """The checksum of the weights of each frozen model."""

    @property
    def _data_and_initial_weights(self) -> list[object]:
        return [
            self.data_fingerprint,
            self.starting_point,
            self.revisions,
            *sorted(self.used.items()),
        ]

    @property
    def digest(self) -> str:
        return digest_of([self.config.digest, self._data_and_initial_weights])

    @property
    def resume_digest(self) -> str:
        """Runs with one resume digest follow the same path, whatever their world size."""
        return digest_of([self.config.resume_digest, self._data_and_initial_weights])

    def has_data_and_initial_weights_of(self, record: Record) -> bool:
        revisions = record.get("revisions", self.revisions)
        return [
            record["data_fingerprint"],
            record["starting_point"],
            revisions,
            *sorted(record.get("used", {}).items()),
        ] == self._data_and_initial_weights

    def as_record(self, settings: Experiment) -> Record:
        return self.config.as_record(settings) | {
            "data_fingerprint": self.data_fingerprint,
            "source_digest": digest_of([version(), self.config.code]),
            "starting_point": self.starting_point,
            "revisions": self.revisions,
            "shards": self.shards,
            "used": self.used,
            "resume_digest": self.resume_digest,
        }


class Inputs(NamedTuple):
    """What a training job reads. In the store, nothing can change it under the job."""

    provenance: Provenance
    data: Path
    """The dataset's folder, or the one that holds those of a mixture."""
    starting_weights: Path | None
    key: str | None = None
    """Under which the store gets the result."""
    used_weights: dict[str, Path] = {}
