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
from everyrank.utils.restarts import JobNotes
from everyrank.utils.storage import Record, flush_to_disk, sha256_of


class CheckpointWriter:
    """Every rank has to call each method. An error shows at the next checkpoint, or at `wait`."""

    def __init__(self, store: CheckpointStore, origin: Record, ranks: Ranks, step: int) -> None:
        self._last_saved, self._notes = step, JobNotes.of_this_job()
        self._note_progress(step)
        self.store, self._origin, self._ranks = store, origin, ranks
        self.stable_until = store.stable_until
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def _note_progress(self, step: int) -> None:
        if self._notes:
            self._notes.note_saved(step)

    def _record(self, strategy: Strategy, is_shared: bool) -> Record:
        own = {"strategy": strategy.state(), "time": time.time(), "is_shared": is_shared}
        return self._origin | own

    def write_alone(self, strategy: Strategy, groups: dict[str, Named], history: History) -> bool:
        """After a rank has died, and without any collective. Return whether this rank saved."""

        def make() -> Checkpoint:
            named = ((f"{group}/{n}", t) for group, own in groups.items() for n, t in own)
            whole = strategy.snapshot(named, also_here=True)
            return Checkpoint(self._record(strategy, False), whole, {}, history)

        self.close()
        has_saved = self.store.save_for_the_dead(history.step, self._last_saved, make)
        self._note_progress(history.step)
        return has_saved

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
        self._last_saved = history.step
        self._note_progress(history.step)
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
            record = self._record(strategy, is_shared)
            checkpoint = Checkpoint(record, whole, parts, history.snapshot())
            self._saving = self._thread.submit(self.store.save, checkpoint)

    def _write_parts(self, strategy: Strategy, distributed: Tensors) -> dict[Path, str]:
        """All ranks write at once. Return each file with its checksum."""
        own = {
            name: tensor
            for name, tensor in distributed.items()
            if strategy.is_first_replica(tensor)
        }
        path = self.store.incoming / f"part-{self._ranks.rank}.safetensors"

        def write() -> tuple[Path, str]:
            with writing(path):
                path.parent.mkdir(exist_ok=True)
                save_pieces(own, path)
                flush_to_disk(path)
                return path, sha256_of(path)

        return dict(filter(None, self._ranks.on_each(write, takes_part=bool(own))))
