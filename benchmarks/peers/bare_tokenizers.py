"""The `tokenizers` library on all cores, with nothing stored. Prints its count of tokens."""

import itertools
import json
import sys
from pathlib import Path

from tokenizers import Tokenizer

tokenizer, tokens = Tokenizer.from_pretrained(sys.argv[1]), 0
for path in Path(sys.argv[2]).glob("train-*.jsonl"):
    with path.open() as lines:
        while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
            # Each document has an end token too.
            tokens += sum(len(found.ids) + 1 for found in tokenizer.encode_batch_fast(texts))
print(tokens)
