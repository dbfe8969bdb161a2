"""Where a built-in `source` comes from. Each dataset kind lists its own."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Bundled:
    """Data that is generated, or that comes inside an installed package."""

    package: str | None = None


@dataclass(frozen=True)
class Download:
    """Files that are fetched from the first of `mirrors` that serves them."""

    licence: str
    mirrors: tuple[str, ...]
    files: dict[str, str | None] = field(default_factory=dict)
    """Each file's path below a mirror, and its sha256 unless `sha256_of_all` covers it."""
    sha256_of_all: str | None = None
    """The sha256 of the files' hexadecimal sha256 sums, joined in order."""


GITHUB = "https://raw.githubusercontent.com"
