"""Under `accelerate launch`, refuses a config that asks for something other than the study does."""

import os

from everyrank.errors import StudyError
from everyrank.tasks.settings import Experiment


def refuse_conflicting_config(settings: Experiment) -> None:
    def given(name: str) -> str:
        return os.environ.get(f"ACCELERATE_{name}", "").lower()

    asked: dict[str, object] = {}
    if given("USE_DEEPSPEED") == "true":
        if given("DEEPSPEED_CONFIG_FILE") not in ("", "none"):
            raise StudyError(
                "the accelerate config names a DeepSpeed config file, which everyrank does not "
                "read. Remove it, and set strategy: zero2 or zero3 in the study."
            )
        asked["strategy"] = f"zero{given('DEEPSPEED_ZERO_STAGE') or 2}"
        if given("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE") not in ("", "none"):
            asked["offload"] = True
    elif given("USE_FSDP") == "true":
        asked["strategy"] = "fsdp"
    if given("MIXED_PRECISION") not in ("", "no"):
        asked["precision"] = given("MIXED_PRECISION")
    for key, value in asked.items():
        if getattr(settings, key) != value:
            raise StudyError(
                f"the accelerate config asks for {key}: {value}, and the study has {key}: "
                f"{getattr(settings, key)}. The study decides; make the two agree."
            )
