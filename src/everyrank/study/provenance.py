"""What a run is made from. Its result and its checkpoints record this, and are judged by it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from everyrank.study.corrections import corrections_of
from everyrank.tasks.settings import Experiment
from everyrank.utils.installation import version
from everyrank.utils.settings import flattened
from everyrank.utils.storage import Record, differences, digest_of

# Settings that change how a run is carried out or watched, and neither its weights nor its scores.
_OPERATIONAL = {"resources", "nodes", "stall_timeout", "cache_mb", "workers", "trackers"}
_OPERATIONAL |= {"checkpoint_every", "keep_checkpoints", "check_repeatable", "parity_steps"}
_OPERATIONAL |= {"also_test_on"}
# Settings that only name something, whose content counts instead.
_NAMES = {"init_from", "inputs", "sweep", "variants"}
# Settings that an unfinished run may change and still resume. A finished one is trained again,
# since its tables report on its ranks, and its hash is evidence about them.
_RESUMABLE = {"world_size", "share_gpus", "shard_weights"}
_FIXED_FOR_A_RUN = ("task", "seed", "global_batch", "max_samples", "balance", "optimizer.name")
_SHARES = ("dataset.", "shares_from_step.")


def starting_point(
    settings: Experiment, weights: Path | None, checksum: Callable[[Path], str]
) -> str | None:
    """Hash the files that a run's initial weights come from, if there are any."""
    files = [*settings.starting_files(), *([weights] if weights else [])]
    return digest_of([checksum(path) for path in files if path.exists()]) if files else None


def _with_defaults(stored: Record, block: BaseModel) -> Record:
    """Give the keys that a later release has added their defaults."""
    filled = dict(stored)
    for key, field in type(block).model_fields.items():
        if key not in stored:
            filled[key] = to_jsonable_python(field.get_default(call_default_factory=True))
        elif isinstance(inner := getattr(block, key), BaseModel) and isinstance(stored[key], dict):
            filled[key] = _with_defaults(stored[key], inner)
    return filled


def _deciding(values: Record, settings: Experiment) -> Record:
    """Return, by dotted key, those of an experiment's values that its result depends on."""
    of_model = (*settings.follow_up_keys, *settings.idle_model_keys())
    ignored = {*_OPERATIONAL, *_NAMES, *settings.unused_keys(), *(f"model.{k}" for k in of_model)}
    prefixes = tuple(f"{key}." for key in ignored)
    flat = flattened(values)
    flat.pop(
        "dataset", None
    )  # That is only a name. A mixture's shares, such as dataset.web, count.
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(prefixes)}


@dataclass(frozen=True)
class Recipe:
    """The part that a user edits, and that `everyrank keep` can declare to be unchanged."""

    settings: Record
    code: dict[str, str]
    inputs: dict[str, str]
    corrections: list[str]
    """The names of those that everyrank had."""

    @classmethod
    def of(cls, settings: Experiment, code: dict[str, str], inputs: dict[str, str]) -> "Recipe":
        values = _deciding(settings.model_dump(mode="json"), settings)
        return cls(values, code, inputs, [fix.name for fix in corrections_of(settings)])

    @classmethod
    def recorded(cls, record: Record, settings: Experiment) -> "Recipe":
        """Return the recipe of a result or a checkpoint of any release, in today's terms."""
        stored = _with_defaults(settings.as_recorded(record["settings"]), settings)
        values = _deciding(stored, settings)
        if "code" not in record:  # 7ebf85f has one digest for all code, so an edit may hide in it.
            return cls(values, {"everyrank": record["source_digest"]}, {}, [])
        code = {name: digest for name, digest in record["code"].items() if name != "everyrank"}
        return cls(values, code, record["inputs"], record.get("corrections", []))

    def as_record(self, settings: Experiment) -> Record:
        return vars(self) | {"settings": settings.model_dump(mode="json")}

    def to_resume(self) -> "Recipe":
        """Return the part that has to stay the same for a checkpoint to be resumed."""
        free = _RESUMABLE | ({"tensor_parallel"} if self.settings.get("tensor_slices") else set())
        return replace(self, settings={k: v for k, v in self.settings.items() if k not in free})

    @property
    def digest(self) -> str:
        return digest_of(vars(self))

    @property
    def resume_digest(self) -> str:
        return self.to_resume().digest

    def bars_resuming(self, then: "Recipe", settings: Experiment) -> list[str]:
        """Return the changed keys that fix the order of samples or the optimizer's state."""
        keys = [*_FIXED_FOR_A_RUN, *(f"model.{key}" for key in settings.keys_that_lay_out_rows)]
        keys += sorted(key for key in self.settings | then.settings if key.startswith(_SHARES))
        return [key for key in keys if self.settings.get(key) != then.settings.get(key)]

    def edits_since(self, then: "Recipe") -> list[str]:
        def changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
            return sorted(key for key in before | now if before.get(key) != now.get(key))

        return [
            *differences(then.settings, self.settings),
            *(f"the code of {name}" for name in changed(then.code, self.code)),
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
    def _data_and_initial_weights(self) -> list[object]:
        return [self.data_fingerprint, self.starting_point, self.revisions]

    @property
    def digest(self) -> str:
        return digest_of([self.recipe.digest, self._data_and_initial_weights])

    @property
    def resume_digest(self) -> str:
        """Runs with one resume digest follow the same path, whatever their world size."""
        return digest_of([self.recipe.resume_digest, self._data_and_initial_weights])

    def has_materials_of(self, record: Record) -> bool:
        revisions = record.get("revisions", self.revisions)
        return [
            record["data_fingerprint"],
            record["starting_point"],
            revisions,
        ] == self._data_and_initial_weights

    def as_record(self, settings: Experiment) -> Record:
        return self.recipe.as_record(settings) | {
            "data_fingerprint": self.data_fingerprint,
            "source_digest": digest_of([version(), self.recipe.code]),
            "starting_point": self.starting_point,
            "revisions": self.revisions,
            "resume_digest": self.resume_digest,
        }
