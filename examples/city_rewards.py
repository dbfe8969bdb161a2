"""Rewards of your own for GRPO, in both forms: answer with the city, and with nothing else.

Write the prompts: python examples/city_rewards.py data/cities.jsonl
Train on them:     make STUDY=config/own_reward.yaml
"""

import json
import random
import re
import sys
from pathlib import Path

CITIES = "Paris Rome Oslo Lima Cairo Tokyo Berlin Madrid Vienna Dublin Sydney Boston".split()  # noqa: SIM905
SENTENCES = (
    "My {who} moved to {city} last spring.",
    "We met a {who} on the train to {city}.",
    "In {city}, the {who} opened a small shop.",
    "The {who} from {city} is late again.",
)
PEOPLE = ("teacher", "doctor", "friend", "cousin", "baker")


def word_f1(completion: str, city: str) -> float:
    """One completion at a time. `city` is a field under the dataset's `keep`."""
    words = re.findall(r"\w+", completion.casefold())
    return 2 / (len(words) + 1) if city.casefold() in words else 0.0


def exact(completions: list[str], city: list[str], **_: object) -> list[float]:
    """A prompt's completions at once, as TRL calls its rewards."""
    return [float(text.strip(" .") == name) for text, name in zip(completions, city, strict=True)]


def write_prompts(path: Path) -> None:
    records = [
        {"question": f"Name the city: {sentence.format(who=who, city=city)}", "city": city}
        for sentence in SENTENCES
        for who in PEOPLE
        for city in CITIES
    ]
    random.Random(0).shuffle(records)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
