"""The first pass of an `EmbeddingTask`: the gradient of a step's loss for every embedding."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from everyrank.core.distributed import all_gather_object
from everyrank.core.engine import StepEngine
from everyrank.core.prefetch import MicroBatch
from everyrank.core.sampler import StepRows
from everyrank.core.seeding import seed_everything
from everyrank.strategies.base import Strategy
from everyrank.tasks.base import as_loss
from everyrank.tasks.embedding import EmbeddingTask, WithStepGradients
from everyrank.train.batches import to_device
from everyrank.utils.errors import StudyError


def embedding_gradients(
    strategy: Strategy, engine: StepEngine, step: StepRows, local: list[MicroBatch], count: float
) -> Callable[[MicroBatch], MicroBatch]:
    """Return a function that gives any micro-batch of the step its part of the gradient.

    Every rank computes the whole loss from the same embeddings, and so gets the same bits.
    """
    ranks, train_module, seed = strategy.ranks, strategy.train_module, strategy.settings.seed
    task, model = train_module.task, strategy.model
    assert isinstance(task, EmbeddingTask)
    if strategy.settings.has_sharded_weights:
        raise StudyError(f"{task.settings.task}: needs whole weights. Use exact or ddp, unsharded.")
    embedded = {}
    for micro in local:
        seed_everything(seed, step.number, micro.index, "loss")  # Dropout as in the second pass.
        found = train_module.embed(to_device(micro.batch, ranks.device))
        embedded[micro.index] = tree_map(lambda rows: rows.to("cpu", copy=True), found)
        engine.buffers.undo_changes()
    of_ranks = all_gather_object(embedded, ranks.dp_group, ranks.waiting)
    by_index = {index: found for of_rank in of_ranks for index, found in of_rank.items()}
    parts, layouts = zip(*(tree_flatten(by_index[i]) for i in sorted(by_index)), strict=True)
    columns = list(zip(*parts, strict=True))
    joined = [torch.cat(column).to(ranks.device) for column in columns]
    inputs = [rows.detach().requires_grad_(rows.is_floating_point()) for rows in joined]

    seed_everything(*(loss_seed := (seed, step.number, "step loss")))
    with train_module.autocast():
        loss = as_loss(task.step_loss(model, tree_unflatten(inputs, layouts[0]))).total
    loss.backward(inputs=[rows for rows in inputs if rows.requires_grad])
    engine.buffers.undo_changes()
    split = [
        None if rows.grad is None else rows.grad.split([len(part) for part in column])
        for rows, column in zip(inputs, columns, strict=True)
    ]
    whole = tree_unflatten(joined, layouts[0])

    def attach(micro: MicroBatch) -> MicroBatch:
        gradients = [None if pieces is None else pieces[micro.index] for pieces in split]
        only_in_first = None if micro.index else whole
        micro.batch = WithStepGradients(micro.batch, gradients, only_in_first, loss_seed)
        micro.on_device = None
        # The step's metrics come from its first micro-batch, and cover all of its rows.
        micro.count = count if micro.rows and not micro.index else 0
        return micro

    return attach
