"""A look at each dataset's samples, and at the images that a classifier got most wrong."""

import base64
import io

import numpy as np
import pandas as pd
from PIL import Image

from everyrank.checks.evidence import Evidence
from everyrank.report import plots
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record

_SHOWN = {"images": 12, "meshes": 6, "midi": 4, "table": 4, "prompts": 4}
_MOST_CHARACTERS, _MOST_COLUMNS = 300, 10


def _png(image: np.ndarray) -> str:
    buffer = io.BytesIO()
    picture = Image.fromarray(image[..., :3] if image.shape[2] >= 3 else image[..., 0])
    picture.thumbnail((128, 128))
    picture.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def is_readable(evidence: Evidence, dataset: str) -> bool:
    """Damaged shards are for the audit to report; the page has to be written all the same."""
    audit = evidence.audits.get(dataset) if dataset in evidence.datasets else None
    return audit is not None and all(check["passed"] for check in audit["checks"])


def mistakes(evidence: Evidence, dataset: str, found: list[Record]) -> list[Record]:
    if not found:
        return []
    classes = evidence.datasets[dataset]["info"]["classes"]
    test = ShardDataset(evidence.study.layout.data(dataset) / "test")
    return [
        {
            "image": _png(test[int(np.searchsorted(test.index["key"], entry["key"]))]["image"]),
            "caption": f"{classes[entry['label']]}, taken for {classes[entry['guess']]}",
        }
        for entry in found
    ]


def preview(evidence: Evidence, dataset: str) -> Record:
    """Return pictures or table rows for a few samples, spread over the training split."""
    layout, kind = evidence.study.layout, evidence.study.datasets[dataset].kind
    train, info = ShardDataset(layout.data(dataset) / "train"), evidence.datasets[dataset]["info"]
    places = np.unique(np.linspace(0, len(train) - 1, _SHOWN[kind]).astype(int))
    pictures, rows = [], []
    for number, sample in enumerate(train[int(place)] for place in places):
        if kind == "images":
            pictures.append(
                {"image": _png(sample["image"]), "caption": info["classes"][sample["label"]]}
            )
        elif kind == "meshes":
            figure = plots.mesh(sample["vertices"], sample["faces"])
            image = plots.embed(figure, layout.plots / "data" / f"{dataset}_{number}.svg")
            caption = sample["caption"] or sample.get("source", "")
            pictures.append({"image": image, "caption": caption[:80]})
        elif kind == "midi":
            start = " ".join(info["vocabulary"][token] for token in sample["tokens"][1:9])
            rows.append({"file": sample["source"], "tokens": len(sample["tokens"]), "start": start})
        elif kind == "table":
            features = zip(
                info["columns"][:_MOST_COLUMNS], sample["features"].tolist(), strict=False
            )
            rows.append(dict(features) | {"(label)": info["classes"][sample["label"]]})
        else:
            rows.append({key: sample[key][:_MOST_CHARACTERS] for key in ("question", "answer")})
    return {"name": dataset, "pictures": pictures, "rows": pd.DataFrame(rows)}
