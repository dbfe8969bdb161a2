"""Takes a checkpoint from the ranks, and has the leader finish it while training goes on."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from everyrank.exact.tensors import is_distributed
from everyrank.parallel.ranks import Ranks
from everyrank.parallel.stored import save_pieces
from everyrank.parallel.strategy import Named, Strategy, Tensors
from everyrank.parallel.tensors import part_number
from everyrank.storage import Record, flush_to_disk, sha256_of
from everyrank.training.checkpoint_store import CheckpointStore
from everyrank.training.checkpoints import Checkpoint, writing
from everyrank.training.history import History


class CheckpointWriter:
    """Every rank has to call each method. An error shows at the next checkpoint, or at `wait`."""

    def __init__(self, store: CheckpointStore, origin: Record, ranks: Ranks) -> None:
        self._store, self._origin, self._ranks = store, origin, ranks
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        self._ranks.on_leader(lambda: saving and saving.result())

    def close(self) -> None:
        """After an error, let a checkpoint that is under way be finished."""
        self._thread.shutdown()

    def write(self, strategy: Strategy, groups: dict[str, Named], history: History) -> None:
        self.wait()
        whole: Tensors = {}
        distributed: Tensors = {}
        for group, named in groups.items():
            for name, tensor in named:
                if is_distributed(tensor):
                    distributed[f"{group}/{name}"] = tensor
                else:
                    whole |= strategy.snapshot([(f"{group}/{name}", tensor)])
        parts = self._write_parts(distributed) if distributed else {}
        if self._ranks.leads:
            record = self._origin | {"strategy": strategy.state(), "time": time.time()}
            checkpoint = Checkpoint(record, whole, parts, history.as_it_stands())
            self._saving = self._thread.submit(self._store.save, checkpoint)

    def _speaks_for(self, tensor: Tensor) -> bool:
        """Of the ranks that hold the same piece, the first writes it."""
        ranks, cut = self._ranks, part_number(tensor)
        places = {"data": ranks.data_rank, "tensor": ranks.tensor_rank}
        return all(axis in cut or place == 0 for axis, place in places.items())

    def _write_parts(self, distributed: Tensors) -> dict[Path, str]:
        """All ranks write at once. Return each file with its checksum."""
        own = {name: tensor for name, tensor in distributed.items() if self._speaks_for(tensor)}
        path = self._store.incoming / f"part-{self._ranks.rank}.safetensors"

        def write() -> tuple[Path, str]:
            with writing(path):
                path.parent.mkdir(exist_ok=True)
                save_pieces(own, path)
                flush_to_disk(path)
                return path, sha256_of(path)

        return dict(filter(None, self._ranks.on_each(write, takes_part=bool(own))))
