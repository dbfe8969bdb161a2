"""Shares the Trainer's evaluation among the ranks, with the same scores on any number of them."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self

import torch.distributed as dist
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import nested_truncate

from everyrank.core.buffers import saved_buffers
from everyrank.core.distributed import all_gather_object, group_size
from everyrank.core.seeding import preserving_rng_state, seed_everything
from everyrank.core.tensors import assign
from everyrank.core.transformers_state import dynamic_ropes, on_global_generator, reset_ropes


class SharedEvaluation:
    """Stands in for the Trainer's loader, its `prediction_step` and its `gather_function`.

    accelerate would repeat samples to fill the last batches, and the best model or an early stop
    would then depend on the ranks. Here every rank goes through the same batches. Each runs the
    model on one batch of a round, and gets the outputs of the others.
    """

    def __init__(self, trainer: Any, dataloader: Any) -> None:
        self._trainer, self.dataset = trainer, dataloader.dataset
        self._size = trainer.args.per_device_eval_batch_size
        collate = on_global_generator(dataloader.collate_fn)
        self._batches = DataLoader(self.dataset, self._size, collate_fn=collate)
        self._group = dist.group.WORLD if dist.is_initialized() else None
        self._ropes = dynamic_ropes(trainer.model.modules())
        self._round: list[tuple[int, Any]] = []
        self._outputs: deque[Any] = deque()
        self._rows = self._size

    def __enter__(self) -> Self:
        trainer = self._trainer
        self._predict, self._preprocess = (
            trainer.prediction_step,
            trainer.preprocess_logits_for_metrics,
        )
        trainer.prediction_step, trainer.gather_function = self._next_outputs, self._unpadded
        trainer.preprocess_logits_for_metrics = None  # It shrinks the logits before they are sent.
        self._buffers = {name: b.clone() for name, b in saved_buffers(trainer.model).items()}
        return self

    def __exit__(self, *_: object) -> None:
        for name, buffer in saved_buffers(self._trainer.model).items():
            assign(buffer, self._buffers[name])  # Each rank has seen other batches.
        del self._trainer.prediction_step
        self._trainer.preprocess_logits_for_metrics = self._preprocess

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        numbered = enumerate(self._batches)
        while batches := list(islice(numbered, group_size(self._group))):
            self._round = batches
            for index, batch in batches:
                self._rows = min(self._size, len(self.dataset) - index * self._size)
                yield batch

    def _next_outputs(self, model: Any, _: Any, *others: Any, **options: Any) -> Any:
        if not self._outputs:
            rank, local = self._group.rank() if self._group else 0, None
            for index, batch in self._round[rank : rank + 1]:
                with preserving_rng_state():
                    seed_everything(self._trainer.args.seed, "evaluate", index)
                    reset_ropes(self._ropes)
                    loss, logits, labels = self._predict(model, batch, *others, **options)
                if logits is not None and self._preprocess:
                    logits = self._preprocess(logits, labels)
                local = (loss, logits, labels)
            sent = send_to_device(local, "cpu") if self._group else local
            self._outputs.extend(all_gather_object(sent, self._group)[: len(self._round)])
        return send_to_device(self._outputs.popleft(), self._trainer.args.device)

    def _unpadded(self, values: Any) -> Any:
        """The Trainer repeats a batch's loss for a full batch, even if the batch is short."""
        return nested_truncate(values, self._rows) if self._rows < self._size else values
