"""What the rules and scripts in a study folder of release 7ebf85f call."""

import sys
from typing import Any

from everyrank.study.jobs import follow_up
from everyrank.study.loading import load_started
from everyrank.study.schema import Run
from everyrank.workflow.planner import Planner


class _NoDigests:
    def dataset(self, name: str) -> str:
        return ""

    audit = dataset


class Pipeline(Planner):
    """Those rules pass digests as `params` and call handlers. The planner now sees to both."""

    digests = _NoDigests()

    def __init__(self, workflow: Any, default_study: str, default_gpu_study: str) -> None:
        super().__init__(workflow, {}, default_study, default_gpu_study)

    def run_digest(self, wildcards: Any) -> str:
        return ""

    music_digest = run_digest

    def report_digest(self) -> str:
        return ""

    def start(self) -> None:
        pass

    conclude = start

    def makes_music(self, run: Run) -> bool:
        return "generate" in run.settings.follow_ups()


def generate_for_run(run: Run) -> None:
    follow_up(load_started(sys.argv[1]), run, "generate")  # The script passes on only the run.
