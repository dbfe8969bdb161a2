"""A task whose loss compares the embeddings of a whole step, as a contrastive loss does."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from everyrank.core.seeding import seed_everything
from everyrank.tasks.base import Loss, Task, as_loss


class WithStepGradients(NamedTuple):
    """A micro-batch, once the loss of its whole step is known."""

    batch: Any
    gradients: list[Tensor | None]
    """Of that loss, with respect to this micro-batch's embeddings."""
    step_embeddings: Any
    """Only the step's first micro-batch has them, since the loss has to count once."""
    seed: tuple[object, ...]


class EmbeddingTask(Task):
    """Write `embed` and `step_loss` in place of `loss`.

    A step first computes all its embeddings without gradients, and the gradient of the loss with
    respect to them. Each micro-batch is then run again, and passes its part back through the model.
    The result is that of one large batch, in the memory of one micro-batch.
    """

    has_unused_parameters = True  # Only one micro-batch reaches the weights of `step_loss`.

    @abstractmethod
    def embed(self, model: nn.Module, batch: Any) -> Any:
        """Return a tensor with one row for each sample, or a tuple or dict of them, labels too."""

    @abstractmethod
    def step_loss(self, model: nn.Module, embeddings: Any) -> Tensor | Loss:
        """Return the loss summed over the rows of all micro-batches, which come concatenated.

        It may use weights of the model, such as a temperature.
        """

    def loss(self, model: nn.Module, batch: Any) -> Tensor | Loss:
        """Outside a training step, as in evaluation, the rows of one batch meet only each other."""
        if not isinstance(batch, WithStepGradients):
            return self.step_loss(model, self.embed(model, batch))
        pairs = zip(tree_leaves(self.embed(model, batch.batch)), batch.gradients, strict=True)
        products = [(rows * gradient).sum() for rows, gradient in pairs if gradient is not None]
        surrogate = torch.stack(products).sum()
        zero = surrogate - surrogate.detach()  # It adds the gradient, and nothing to the value.
        if batch.step_embeddings is None:
            return zero
        seed_everything(*batch.seed)  # The draws that the embeddings' gradients came from.
        whole = as_loss(self.step_loss(model, batch.step_embeddings))
        return Loss(whole.total + zero, whole.metrics)
