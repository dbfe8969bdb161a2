"""The keys and the built-in sources of `kind: midi`."""

from typing import Annotated

from pydantic import Field, StrictInt

from everyrank.data.sources.settings import GITHUB, Bundled, DatasetKind, Download

_BUILT_IN: dict[str, Bundled | Download] = {
    "bach-chorales": Bundled(package="music21"),
    "maestro": Download(
        "CC BY-NC-SA 4.0, for non-commercial use only; Google Magenta",
        ("https://storage.googleapis.com/magentadata/datasets/maestro/v3.0.0/",),
        {
            "maestro-v3.0.0-midi.zip": (
                "70470ee253295c8d2c71e6d9d4a815189e35c89624b76d22fce5a019d5dde12c"
            )
        },
    ),
    "pop909": Download(
        "MIT; Ziyu Wang, Ke Chen and colleagues at Music X Lab",
        (f"{GITHUB}/music-x-lab/POP909-Dataset/d83e6edba6872a704f5d3b8b32f5cb540088dae6/POP909/",),
        {f"{number:03}/{number:03}.mid": None for number in range(1, 910)},
        sha256_of_all="faab2733ab361ed397eda45c3fbbc74a95e4c3af60490ea678dea5c3969f8627",
    ),
}


class Midi(DatasetKind):
    """`kind: midi`: MIDI and MusicXML files."""

    implementation = "everyrank.data.sources.midi.reader:MidiReader"
    built_in = _BUILT_IN

    sustain_pedal: bool = True
    """Lengthen notes for as long as the pedal holds them."""
    melody: Annotated[StrictInt, Field(ge=1)] | str | tuple[str, ...] | None = None
    """For `mode: accompany`: a track's name, a list of names, its number from 1, or `highest`."""
