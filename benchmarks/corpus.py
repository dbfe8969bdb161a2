"""A corpus of any size, made of the paragraphs of Python's standard library in random order."""

import json
import random
import sysconfig
from pathlib import Path

_BYTES_OF_A_FILE = 100_000_000
_PARAGRAPHS_OF_A_DOCUMENT = (1, 30)
TINY_LLAMA = {"model_type": "llama", "hidden_size": 16, "num_hidden_layers": 1}
TINY_LLAMA |= {"num_attention_heads": 2, "intermediate_size": 16}


def write_corpus(folder: Path, size: float) -> None:
    """Write this many bytes of text as JSON Lines, and a test split of one document."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paragraphs = [part for path in sources for part in path.read_text().split("\n\n") if part]
    draw, written = random.Random(0), 0
    folder.mkdir(parents=True)
    (folder / "test.jsonl").write_text(json.dumps({"text": "Nothing is measured on this."}))
    while written < size:
        until = min(size, written + _BYTES_OF_A_FILE)
        with (folder / f"train-{written // _BYTES_OF_A_FILE:05}.jsonl").open("w") as file:
            while written < until:
                count = draw.randint(*_PARAGRAPHS_OF_A_DOCUMENT)
                text = "\n\n".join(draw.choices(paragraphs, k=count))
                print(json.dumps({"text": text}), file=file)
                written += len(text.encode())
