"""`everyrank generate`, `everyrank accompany` and `everyrank baseline`."""

import argparse
from pathlib import Path
from typing import Any, TypeVar

from everyrank.tasks.piano.settings import Generate, Sampling
from everyrank.utils.progress import echo
from everyrank.utils.settings import Settings
from everyrank.utils.validation import Problems

S = TypeVar("S", bound=Settings)


def _add_options(command: argparse.ArgumentParser, schema: type[Settings]) -> None:
    for key, field in schema.model_fields.items():
        command.add_argument(
            f"--{key.replace('_', '-')}", default=field.default, help=field.description
        )


def _validated(arguments: argparse.Namespace, schema: type[S]) -> S:
    problems = Problems("the command line", {})
    given = {key: getattr(arguments, key) for key in schema.model_fields}
    wanted = problems.validate(schema, given, ())
    problems.raise_any()
    assert wanted is not None
    return wanted


def _generate(arguments: argparse.Namespace) -> int:
    wanted = _validated(arguments, Generate)
    from everyrank.tasks.piano.generate import generate

    out = arguments.out or arguments.run_dir / "generated"
    echo("\n".join(map(str, generate(arguments.run_dir, wanted, out))))
    return 0


def _accompany(arguments: argparse.Namespace) -> int:
    sampling, track = _validated(arguments, Sampling), arguments.melody
    from everyrank.tasks.piano.accompaniment.songs import accompany_file

    track = int(track) if track and track.isdecimal() else track
    accompany_file(
        arguments.run_dir, arguments.file, arguments.out, track, sampling, arguments.seed
    )
    echo(str(arguments.out))
    return 0


def _baseline(arguments: argparse.Namespace) -> int:
    from everyrank.tasks.piano.baselines import ngram_loss

    for name, order in (("bigram", 2), ("trigram", 3)):
        echo(f"{name}: {ngram_loss(arguments.data_dir, order):.4f} nats a token")
    return 0


def add_commands(commands: Any) -> None:
    generate = commands.add_parser("generate", help="write MIDI files with a piano run")
    generate.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    generate.add_argument("--out", type=Path, metavar="DIR", help="default: RUN_DIR/generated")
    _add_options(generate, Generate)
    generate.set_defaults(action=_generate)

    accompany = commands.add_parser("accompany", help="write an accompaniment for a melody")
    accompany.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    accompany.add_argument("file", type=Path, metavar="MELODY.mid")
    accompany.add_argument("--out", type=Path, metavar="SONG.mid", required=True)
    accompany.add_argument(
        "--melody", metavar="TRACK", help="A track's name, its number from 1, or highest."
    )
    accompany.add_argument(
        "--seed", type=int, default=0, help=Generate.model_fields["seed"].description
    )
    _add_options(accompany, Sampling)
    accompany.set_defaults(action=_accompany)

    baseline = commands.add_parser("baseline", help="score n-gram models on a MIDI dataset")
    baseline.add_argument("data_dir", type=Path, metavar="DATA_DIR", help="results/data/NAME")
    baseline.set_defaults(action=_baseline)
