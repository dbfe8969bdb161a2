"""Small experiments on the built-in table, for `everyrank doctor`."""

from pathlib import Path
from typing import Any


def trials(folder: Path, device: str) -> tuple[dict[str, Any], dict[str, Any]]:
    mlp = {"task": "mlp", "global_batch": 8, "micro_batch": 3}
    experiments = {"mlp": mlp, "mlp_split": mlp | {"tensor_parallel": 2, "precision": "auto"}}
    return {"kind": "table", "source": "demo-table"}, experiments
