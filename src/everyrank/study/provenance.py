"""What a run is made from. Its result and its checkpoints record this, and are judged by it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everyrank.tasks.settings import Experiment
from everyrank.utils.storage import Record, differences, digest_of

# Settings that change neither the weights nor the records.
_OPERATIONAL = {"resources", "stall_timeout", "cache_mb", "keep_checkpoints", "trackers"}
_OPERATIONAL |= {"check_repeatable", "workers", "also_test_on"}
# Settings that only name something, whose content counts instead.
_NAMES = {"dataset", "init_from", "inputs", "sweep", "variants"}
# Settings that an unfinished run may change and still carry on.
_RESUMABLE = {"world_size", "nodes", "share_gpus", "checkpoint_every"}
_RESUMABLE |= {"shard_weights", "parity_steps"}
_FIXED_FOR_A_RUN = ("task", "seed", "global_batch", "max_samples", "optimizer.name")


def starting_point(
    settings: Experiment, weights: Path | None, checksum: Callable[[Path], str]
) -> str | None:
    """Hash the files that a run's first weights come from, if there are any."""
    files = [*settings.starting_files(), *([weights] if weights else [])]
    return digest_of([checksum(path) for path in files if path.exists()]) if files else None


def _flattened(block: Record, prefix: str = "") -> Record:
    flat: Record = {}
    for key, value in block.items():
        nested = isinstance(value, dict) and value
        flat |= _flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _deciding(values: Record, settings: Experiment) -> Record:
    """Return, by dotted key, those of an experiment's values that its result depends on."""
    kept = {key: value for key, value in values.items() if key not in _OPERATIONAL | _NAMES}
    kept["model"] = {k: v for k, v in values["model"].items() if k not in settings.follow_up_keys}
    return {key: value for key, value in _flattened(kept).items() if value != {}}


@dataclass(frozen=True)
class Recipe:
    """The part that a user edits, and that `everyrank keep` can declare to be unchanged."""

    settings: Record
    code: dict[str, str]
    inputs: dict[str, str]

    @classmethod
    def of(cls, settings: Experiment, code: dict[str, str], inputs: dict[str, str]) -> "Recipe":
        return cls(_deciding(settings.model_dump(mode="json"), settings), code, inputs)

    @classmethod
    def recorded(cls, record: Record, settings: Experiment) -> "Recipe":
        """Records of the first release have one digest for all code, and lack later settings."""
        values = _deciding(settings.as_recorded(record["settings"]), settings)
        if "code" in record:
            return cls(values, record["code"], record["inputs"])
        later = Recipe.of(settings, {}, {}).settings
        return cls(later | values, {"everyrank": record["source_digest"]}, {})

    @property
    def digest(self) -> str:
        return digest_of(vars(self))

    @property
    def resume_digest(self) -> str:
        settings = {key: value for key, value in self.settings.items() if key not in _RESUMABLE}
        return digest_of(vars(self) | {"settings": settings})

    def bars_resuming(self, then: "Recipe", settings: Experiment) -> list[str]:
        """Return the changed keys that fix the order of samples or the optimizer's state."""
        keys = [*_FIXED_FOR_A_RUN, *(f"model.{key}" for key in settings.keys_that_lay_out_rows)]
        return [key for key in keys if self.settings.get(key) != then.settings.get(key)]

    def changes_since(self, then: "Recipe") -> list[str]:
        def changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
            return sorted(key for key in before | now if before.get(key) != now.get(key))

        code = changed(then.code, self.code)
        return [
            *differences(then.settings, self.settings),
            *(f"the code of {name}" for name in code),
            *(f"the input {name}" for name in changed(then.inputs, self.inputs)),
        ]


@dataclass(frozen=True)
class Provenance:
    recipe: Recipe
    data_fingerprint: str
    starting_point: str | None
    revisions: dict[str, str]
    """The commit of each Hugging Face model."""

    @property
    def _materials(self) -> list[object]:
        return [self.data_fingerprint, self.starting_point, self.revisions]

    @property
    def digest(self) -> str:
        return digest_of([self.recipe.digest, self._materials])

    @property
    def resume_digest(self) -> str:
        """Runs with one resume digest follow the same path, whatever their world size."""
        return digest_of([self.recipe.resume_digest, self._materials])

    def has_materials_of(self, record: Record) -> bool:
        revisions = record.get("revisions", self.revisions)
        return [record["data_fingerprint"], record["starting_point"], revisions] == self._materials

    def as_record(self, settings: Experiment) -> Record:
        return {
            "settings": settings.model_dump(mode="json"),
            "data_fingerprint": self.data_fingerprint,
            "source_digest": digest_of(self.recipe.code),
            "code": self.recipe.code,
            "inputs": self.recipe.inputs,
            "starting_point": self.starting_point,
            "revisions": self.revisions,
            "resume_digest": self.resume_digest,
        }
