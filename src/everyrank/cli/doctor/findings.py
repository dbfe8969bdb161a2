"""What the doctor has found. Ranks append to one file, so that a crash loses nothing before it."""

import json
from pathlib import Path
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    subject: str
    outcome: Literal["held", "FAILED", "not tried"]
    detail: str


def judged(subject: str, holds: bool, detail: str) -> Finding:
    return Finding(subject, "held" if holds else "FAILED", detail)


def append(path: Path, finding: Finding) -> None:
    with path.open("a") as file:
        file.write(json.dumps(finding) + "\n")


def read(path: Path) -> list[Finding]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [Finding(*json.loads(line)) for line in lines]
