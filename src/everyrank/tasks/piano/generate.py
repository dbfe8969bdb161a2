"""Writes MIDI files with a trained model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from miditok import TSD
from transformers import AutoModelForCausalLM, DynamicCache, TopPLogitsWarper
from transformers.utils import logging

from everyrank.core.order import derive_seed
from everyrank.data.sources.midi import tokens
from everyrank.data.sources.midi.reader import read_notes
from everyrank.data.sources.midi.song import PIANO_KEYS
from everyrank.tasks.language.cache import run_with_cache
from everyrank.tasks.piano.settings import Generate, Piano
from everyrank.utils.errors import BadFile, DataError
from everyrank.utils.progress import Progress
from everyrank.utils.settings import expand_path
from everyrank.utils.storage import write_text

# What may follow each kind of token. Holding the model to it makes every token part of a note.
_FOLLOWERS = {
    "BOS": ("TimeShift", "Pitch"),
    "TimeShift": ("TimeShift", "Pitch"),
    "Pitch": ("Velocity",),
    "Velocity": ("Duration",),
    "Duration": ("TimeShift", "Pitch", "EOS"),
}


def _prompt_tokens(tokenizer: TSD, prompt: str | None) -> list[int]:
    if prompt is None:
        return [tokenizer["BOS_None"]]
    try:
        notes = [note for note in read_notes(expand_path(prompt)) if note.pitch in PIANO_KEYS]
        if not notes:
            raise BadFile("has no notes in the piano's range")
    except (BadFile, OSError) as error:
        raise DataError(f"{prompt}: {error}. Choose another prompt.") from error
    return tokens.encode(tokenizer, notes)[:-1]


@torch.no_grad()
def _continue(
    model: Any, kinds: list[str], start: Sequence[int], wanted: Generate, seed: int
) -> list[int]:
    window, ids = model.config.max_position_embeddings, list(start)
    barred = {
        kind: torch.tensor([other not in followers for other in kinds])
        for kind, followers in _FOLLOWERS.items()
    }
    generator, nucleus = torch.Generator().manual_seed(seed), TopPLogitsWarper(wanted.top_p)
    cache, unseen = DynamicCache(), ids[-window:]
    for made in range(wanted.tokens):
        output = run_with_cache(model, cache, input_ids=torch.tensor([unseen]))
        logits = output.logits[:, -1].float().masked_fill(barred[kinds[ids[-1]]], -torch.inf)
        if made == 0:  # A prompt is a whole piece, and the model would rightly end it.
            logits[:, kinds.index("EOS")] = -torch.inf
        odds = nucleus(None, logits / wanted.temperature).softmax(-1)
        ids.append(int(torch.multinomial(odds, 1, generator=generator)))
        if kinds[ids[-1]] == "EOS":
            break
        unseen = ids[-1:]
        # Past the length that it was trained on, start again from the last half.
        if cache.get_seq_length() >= window:
            cache, unseen = DynamicCache(), ids[-max(1, window // 2) :]
    return ids


def generate(run_folder: Path, wanted: Generate, out: Path) -> list[Path]:
    """Write `sample_<seed>_<n>.mid` files, and `notes.json` for the report."""
    if not (run_folder / "tokenizer.json").exists():
        raise DataError(
            f"{run_folder}: has no tokenizer.json. Name a finished piano run's folder; for one "
            "with model.mode: accompany, use everyrank accompany."
        )
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    tokenizer = TSD(params=run_folder / "tokenizer.json")
    kinds = [token.partition("_")[0] for token in tokens.describe(tokenizer)["vocabulary"]]
    start = _prompt_tokens(tokenizer, wanted.prompt)
    model = AutoModelForCausalLM.from_pretrained(run_folder).eval()
    out.mkdir(parents=True, exist_ok=True)
    pieces, progress = {}, Progress("generate", wanted.samples, "piece")
    for number in range(1, wanted.samples + 1):
        ids = _continue(model, kinds, start, wanted, derive_seed(wanted.seed, number))
        name = f"sample_{wanted.seed}_{number}.mid"
        pieces[name] = tokens.decode(tokenizer, ids)
        (out / name).write_bytes(tokens.to_score(pieces[name]).dumps_midi())
        progress.advance()
    write_text(out / "notes.json", json.dumps(pieces))
    return [out / name for name in pieces]


def write_samples(settings: Piano, run_folder: Path, out: Path) -> None:
    generate(run_folder, settings.model.generate, out)
