"""What a task's report panels are made from."""

from dataclasses import dataclass
from pathlib import Path

from everyrank.data.shards.reader import ShardDataset
from everyrank.utils.storage import Record


@dataclass(frozen=True)
class FinishedRun:
    folder: Path
    result: Record
    """The content of `result.json`."""
    info: Record
    """Facts about the dataset, as the task had them."""
    data: Path | None
    """The dataset's folder, or None for a mixture, or shards that have not passed their audit."""

    @property
    def evaluation(self) -> Record:
        """That of `model.safetensors`, lists included, with names such as `test_loss`."""
        last = self.result["evaluations"][-1] if self.result["evaluations"] else {}
        return last | self.result.get("chosen_evaluation", {})

    def split(self, name: str) -> ShardDataset:
        assert self.data, "the shards are damaged; check `data` first"
        return ShardDataset(self.data / name)
