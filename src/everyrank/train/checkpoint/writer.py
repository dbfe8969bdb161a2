"""Takes a checkpoint from the ranks, and has rank 0 finish it while training goes on."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from everyrank.core.ranks import Ranks
from everyrank.core.tensors import is_dtensor
from everyrank.strategies.base import Named, Strategy, Tensors
from everyrank.strategies.tensor_files import save_pieces
from everyrank.train.checkpoint.files import Checkpoint, writing
from everyrank.train.checkpoint.store import CheckpointStore
from everyrank.train.history import History
from everyrank.utils.storage import Record, flush_to_disk, sha256_of


class CheckpointWriter:
    """Every rank has to call each method. An error shows at the next checkpoint, or at `wait`."""

    def __init__(self, store: CheckpointStore, origin: Record, ranks: Ranks) -> None:
        self._store, self._origin, self._ranks = store, origin, ranks
        self.stable_until = store.stable_until
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        self._ranks.on_rank_zero(lambda: saving and saving.result())

    def close(self) -> None:
        """After an error, let a checkpoint that is under way be finished."""
        self._thread.shutdown()

    def write(
        self, strategy: Strategy, groups: dict[str, Named], history: History, is_shared: bool
    ) -> None:
        self.wait()
        whole: Tensors = {}
        distributed: Tensors = {}
        for group, named in groups.items():
            for name, tensor in named:
                if is_dtensor(tensor):
                    distributed[f"{group}/{name}"] = tensor
                else:
                    whole |= strategy.snapshot([(f"{group}/{name}", tensor)])
        parts = self._write_parts(strategy, distributed) if distributed else {}
        if self._ranks.is_rank_zero:
            record = self._origin | {"strategy": strategy.state(), "time": time.time()}
            record["is_shared"] = is_shared
            checkpoint = Checkpoint(record, whole, parts, history.snapshot())
            self._saving = self._thread.submit(self._store.save, checkpoint)

    def _write_parts(self, strategy: Strategy, distributed: Tensors) -> dict[Path, str]:
        """All ranks write at once. Return each file with its checksum."""
        own = {
            name: tensor
            for name, tensor in distributed.items()
            if strategy.is_first_replica(tensor)
        }
        path = self._store.incoming / f"part-{self._ranks.rank}.safetensors"

        def write() -> tuple[Path, str]:
            with writing(path):
                path.parent.mkdir(exist_ok=True)
                save_pieces(own, path)
                flush_to_disk(path)
                return path, sha256_of(path)

        return dict(filter(None, self._ranks.on_each(write, takes_part=bool(own))))
