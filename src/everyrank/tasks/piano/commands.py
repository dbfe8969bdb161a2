"""`everyrank generate` and `everyrank baseline`."""

import argparse
from pathlib import Path
from typing import Any

from everyrank.tasks.piano.settings import Generate
from everyrank.utils.progress import echo
from everyrank.utils.validation import Problems


def _generate(arguments: argparse.Namespace) -> int:
    problems = Problems("the command line", {})
    given = {key: getattr(arguments, key) for key in Generate.model_fields}
    wanted = problems.validate(Generate, given, ())
    problems.raise_any()
    assert wanted is not None
    from everyrank.tasks.piano.generate import generate

    out = arguments.out or arguments.run_dir / "generated"
    echo("\n".join(map(str, generate(arguments.run_dir, wanted, out))))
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
    for key, field in Generate.model_fields.items():
        generate.add_argument(
            f"--{key.replace('_', '-')}", default=field.default, help=field.description
        )
    generate.set_defaults(action=_generate)

    baseline = commands.add_parser("baseline", help="score n-gram models on a MIDI dataset")
    baseline.add_argument("data_dir", type=Path, metavar="DATA_DIR", help="results/data/NAME")
    baseline.set_defaults(action=_baseline)
