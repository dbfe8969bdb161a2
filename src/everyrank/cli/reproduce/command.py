"""`everyrank reproduce`: trains a stored run again, and compares the two."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from everyrank.cli.reproduce import explain, second_run
from everyrank.cli.reproduce.recorded import Recorded, read_side
from everyrank.cli.reproduce.second_run import SecondRun
from everyrank.cli.reproduce.spot_check import compare_ends, next_checkpoint
from everyrank.study.portability import refuse_unportable
from everyrank.tasks.settings import WEIGHTS
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.progress import echo
from everyrank.utils.storage import read_record, sha256_of


def _refuse_before_launch(run: Recorded, keep: Path | None) -> None:
    settings, weights = second_run.settings_of(run.record), run.path / WEIGHTS
    if weights.exists() and sha256_of(weights) != run.record["weights_sha256"]:
        raise DataError(f"{weights}: does not have the hash in its result.json. Restore it.")
    if keep and keep.exists() and any(keep.iterdir()):
        raise DataError(f"{keep}: is not empty. Give --keep a new folder.")
    second_run.find_starting_weights(run, settings)
    try:
        refuse_unportable(settings)
    except StudyError as error:
        raise StudyError(f"{run.path}: cannot be reproduced here: {error}") from error


def _compare_results(before: Recorded, after: Recorded) -> bool:
    then, now = before.record, after.record
    if "chosen_evaluation" in now.keys() - then.keys():  # Up to 4554455, the last weights led.
        then = then | {"weights_sha256": sha256_of(before.path / "best" / WEIGHTS)}
    for when, result in (("recorded", then), ("now", now)):
        echo(f"{when:>8}: {result['weights_sha256']} (world size {result['world_size']})")
    if then["weights_sha256"] == now["weights_sha256"]:
        echo("The weights are the same, bit for bit.")
        return True
    echo(f"The weights differ. {explain.closeness_of_steps(before.steps, after.steps)}")
    if len(before.steps) != len(after.steps):
        echo(f"There are records of {len(before.steps)} steps then, and {len(after.steps)} now.")
    echo(explain.closeness_of_metrics(then["metrics"], now["metrics"]))
    echo(explain.causes(then, now, before.steps, after.steps))
    return False


def reproduce(
    folder: Path,
    world_size: int | None = None,
    keep: Path | None = None,
    from_step: int | None = None,
    data: Path | None = None,
    variables: Mapping[str, str] = MappingProxyType({}),
) -> bool:
    """Return whether the second run ends with the recorded weights, or the next checkpoint.

    `data` has the shards, if the caller has found them. `variables` are for the ranks.
    """
    read_record(folder / "result.json", "result")
    run, keep = read_side(folder.resolve()), keep and keep.absolute()
    to_step = None if from_step is None else next_checkpoint(run, from_step)
    with (
        second_run.in_working_directory(run),
        tempfile.TemporaryDirectory(prefix="everyrank-") as temporary,
    ):
        _refuse_before_launch(run, keep)
        target = keep or Path(temporary) / "run"
        data = data or second_run.find_data(run, Path(temporary))
        ranks = world_size or second_run.recorded_ranks(run.record)
        second = SecondRun(run.path, data, target, from_step, to_step)
        second_run.start(second, ranks, run.record["settings"]["device"], variables=variables)
        if from_step is None or to_step is None:
            return _compare_results(run, read_side(target))
        return compare_ends(run, from_step, to_step, target)
