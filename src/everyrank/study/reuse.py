"""Spares a training job its work, if a run with the same samples and settings has finished."""

from pathlib import Path

from everyrank.data.mixtures import read_dataset
from everyrank.data.shards.manifest import DATASET
from everyrank.study import store
from everyrank.study.provenance import Provenance
from everyrank.study.run_folder import RESULT, TEST_PREDICTIONS, RunFolder, has_diverged
from everyrank.study.saved_run import SavedRun
from everyrank.study.schema import Run
from everyrank.utils import findings
from everyrank.utils.errors import bullets
from everyrank.utils.findings.running import NOT_SCORED_AGAIN
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, sha256_of, write_record


def finished_result(run: Run, provenance: Provenance, data: Path) -> Record | None:
    """Show such a run in its folder, and return its result if nothing is left to do.

    Equal samples may have come from other files and rows. The job then resumes from the last
    checkpoint, which trains nothing, and writes the scores and predictions anew.
    """
    folder = RunFolder(run.folder)
    saved = SavedRun(folder, run.settings, provenance.config)
    equal = [
        (place, result)
        for place in (folder, *folder.stored())
        if (result := place.result())
        and provenance.has_data_and_initial_weights_of(result)
        and saved.is_up_to_date(result)
    ]
    equal.sort(key=lambda found: found[1].get("shards") != provenance.shards)
    for place, result in equal:
        if damaged := place.damaged_files(result, sha256_of):
            echo(f"{place.path}: these files are missing or have changed:{bullets(damaged)}")
            continue
        store.show_run(place, folder)
        if result.get("shards") != provenance.shards:
            if has_diverged(result):
                return None
            if saved.has_checkpoint_of(result["metrics"]["steps"]):
                echo(f"{run.label}: has the same samples and settings, so it is only scored again")
                return None
            result = _on_new_shards(run, result, provenance, data)
        ended = (
            "diverged" if has_diverged(result) else f"finished, weights {result['weights_sha256']}"
        )
        echo(f"{run.label}: has already {ended}")
        return result
    return None


def _on_new_shards(run: Run, result: Record, provenance: Provenance, data: Path) -> Record:
    store.save_shown_run(RunFolder(run.folder))
    with findings.collecting(run.label, run.settings.allow) as found:
        NOT_SCORED_AGAIN.report(
            "its weights were taken over, but its last checkpoint is gone, so its scores are "
            f"those of the earlier shards and it has no {TEST_PREDICTIONS}. Use everyrank "
            f"evaluate and predict, or train it again with --forcerun train_{run.experiment}"
        )
    dataset = read_dataset(data, run.settings.dataset)
    earlier = [finding for finding in result.get("findings", ()) if finding not in found]
    result |= {"shards": provenance.shards, "findings": earlier + found}
    (run.folder / TEST_PREDICTIONS).unlink(missing_ok=True)
    write_record(run.folder / DATASET, "dataset", dataset)
    write_record(run.folder / RESULT, "result", result)
    return result
