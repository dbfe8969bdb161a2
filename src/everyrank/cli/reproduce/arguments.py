"""The arguments of `reproduce`, `diff`, `trace`, `try` and `bundle`."""

import argparse
from argparse import Namespace
from pathlib import Path
from typing import Any

from everyrank.utils.errors import StudyError

# Each command imports its own code, so that none waits for the libraries of another.


def _reproduce(given: Namespace) -> int:
    from everyrank.cli.reproduce.bundle import reproduce_bundle
    from everyrank.cli.reproduce.command import reproduce

    options = {"world_size": given.world_size, "keep": given.keep, "from_step": given.from_step}
    if given.run_dir.is_file():
        return int(not reproduce_bundle(given.run_dir, given.trust, given.data, **options))
    if given.data:
        raise StudyError("--data goes with a bundle. A run's folder finds its own data.")
    return int(not reproduce(given.run_dir, **options))


def _diff(given: Namespace) -> int:
    from everyrank.cli.reproduce.diff import diff

    return int(not diff(given.a, given.b))


def _trace(given: Namespace) -> None:
    from everyrank.cli.reproduce.traces import write_trace_of

    write_trace_of(given.run_dir, given.step, given.out)


def _try(given: Namespace) -> int:
    from everyrank.cli.reproduce.diff import try_script

    return int(not try_script([given.script, *given.arguments], max(1, given.steps)))


def _bundle(given: Namespace) -> None:
    from everyrank.cli.reproduce.bundle import write_bundle

    write_bundle(given.run_dir, given.out, given.checkpoints, given.with_data)


def add_commands(commands: Any) -> None:
    again = commands.add_parser("reproduce", help="train a stored run again and compare hashes")
    again.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="or a bundle")
    again.add_argument("--world-size", type=int, metavar="N", help="default: as recorded")
    again.add_argument("--keep", type=Path, metavar="DIR", help="keep the second run here")
    again.add_argument(
        "--from-step", type=int, metavar="N", help="replay only from this checkpoint to the next"
    )
    again.add_argument("--trust", action="store_true", help="run the code that a bundle holds")
    again.add_argument("--data", type=Path, metavar="PATH", help="a bundle's shards or source")
    again.set_defaults(action=_reproduce)

    diff = commands.add_parser("diff", help="find the step and the tensor at which two runs part")
    for side in "ab":
        diff.add_argument(side, type=Path, metavar=side.upper(), help="a run's folder, or a trace")
    diff.set_defaults(action=_diff, error_status=2)

    trace = commands.add_parser(
        "trace", help="write one step's detail, for diff on another machine"
    )
    trace.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    trace.add_argument("--step", type=int, required=True, metavar="N")
    trace.add_argument("--out", type=Path, required=True, metavar="FILE")
    trace.set_defaults(action=_trace)

    attempt = commands.add_parser("try", help="compare a script's first steps on 1 rank and on 2")
    attempt.add_argument("--steps", type=int, default=5, metavar="N", help="default: 5")
    attempt.add_argument("script", metavar="SCRIPT", help="it uses Steps or ExactTrainer")
    attempt.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")
    attempt.set_defaults(action=_try, error_status=2)

    bundle = commands.add_parser("bundle", help="pack a run into one file that reproduce takes")
    bundle.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    bundle.add_argument("--out", type=Path, required=True, metavar="FILE")
    bundle.add_argument("--with-data", action="store_true", help="add the shards")
    bundle.add_argument(
        "--checkpoints", type=int, nargs="*", metavar="STEP", help="default: the last two"
    )
    bundle.set_defaults(action=_bundle)
