"""The `everyrank` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from everyrank import __version__
from everyrank.errors import reported
from everyrank.progress import say
from everyrank.scaffold import init
from everyrank.study import reference
from everyrank.study.loading import load_study
from everyrank.study.problems import Problems
from everyrank.study.tasks import Generate


def _check(arguments: argparse.Namespace) -> int:
    study = load_study(*arguments.study)
    say(f"The study can run: {len(study.datasets)} datasets, {len(study.runs)} runs.")
    return 0


def _init(arguments: argparse.Namespace) -> int:
    init(arguments.folder)
    return 0


def _schema(arguments: argparse.Namespace) -> int:
    print(reference.markdown() if arguments.markdown else reference.json_schema(), end="")
    return 0


def _reproduce(arguments: argparse.Namespace) -> int:
    from everyrank.checks.reproduce import reproduce

    return 0 if reproduce(arguments.run_dir, arguments.world_size, arguments.keep) else 1


def _train_again(arguments: argparse.Namespace) -> int:
    from everyrank.checks.reproduce import train_again
    from everyrank.launch.rank import run_as_rank

    run_as_rank(lambda: train_again(*arguments.folders))


def _generate(arguments: argparse.Namespace) -> int:
    problems = Problems("the command line", {})
    given = {key: getattr(arguments, key) for key in Generate.model_fields}
    wanted = problems.validate(Generate, given, ())
    problems.raise_any()
    assert wanted is not None
    from everyrank.music.generate import generate

    out = arguments.out or arguments.run_dir / "generated"
    say("\n".join(map(str, generate(arguments.run_dir, wanted, out))))
    return 0


def _baseline(arguments: argparse.Namespace) -> int:
    from everyrank.music.baselines import ngram_loss

    for name, order in (("bigram", 2), ("trigram", 3)):
        say(f"{name}: {ngram_loss(arguments.data_dir, order):.4f} nats a token")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="everyrank")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    new = commands.add_parser("init", help="make a new study folder")
    new.add_argument("folder", type=Path, metavar="DIR")
    new.set_defaults(action=_init)

    schema = commands.add_parser("schema", help="print the study file's JSON Schema")
    schema.add_argument("--markdown", action="store_true", help="print a table of keys instead")
    schema.set_defaults(action=_schema)

    check = commands.add_parser("check", help="validate a study without running it")
    check.add_argument("study", nargs="+", type=Path, metavar="STUDY")
    check.set_defaults(action=_check)

    reproduce = commands.add_parser("reproduce", help="run a stored run again and compare hashes")
    reproduce.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    reproduce.add_argument("--world-size", type=int, metavar="N", help="default: as recorded")
    reproduce.add_argument("--keep", type=Path, metavar="DIR", help="keep the second run here")
    reproduce.set_defaults(action=_reproduce)

    again = commands.add_parser("train-again")  # A rank of `reproduce`; not listed.
    again.add_argument("folders", nargs=3, type=Path)
    again.set_defaults(action=_train_again)

    generate = commands.add_parser("generate", help="write MIDI files with a piano run")
    generate.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    generate.add_argument("--out", type=Path, metavar="DIR", help="default: RUN_DIR/generated")
    for key, field in Generate.model_fields.items():
        generate.add_argument(
            f"--{key.replace('_', '-')}", default=field.default, help=field.description
        )
    generate.set_defaults(action=_generate)

    baseline = commands.add_parser("baseline", help="score n-gram models on a MIDI dataset")
    baseline.add_argument("data_dir", type=Path, metavar="DATA_DIR", help="results/data/NAME")
    baseline.set_defaults(action=_baseline)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    with reported():
        return int(arguments.action(arguments))


if __name__ == "__main__":
    raise SystemExit(main())
