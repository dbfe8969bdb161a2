"""`ExactTrainer`: transformers' Trainer, with the same weights on any number of ranks."""

import copy
import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import Trainer, TrainingArguments
from transformers.optimization import GreedyLR

from everyrank.core.sampler import StepPlan
from everyrank.core.steps import Step, Steps
from everyrank.integrations import trainer_checks, trainer_weights
from everyrank.integrations.trainer_evaluation import SharedEvaluation
from everyrank.utils.errors import TrainingError

_AnyTrainer: Any = Trainer  # Its annotations leave nearly every attribute optional.


class ExactTrainer(_AnyTrainer):
    """A step has `global_batch` samples, in micro-batches of `per_device_train_batch_size`.

    The bits depend on both and on `threads`. `check_repeatable`, `buffer_reductions`, `record` and
    `trace_step` are as for `Steps`. The other arguments are the Trainer's.
    """

    control: Any
    lr_scheduler: Any
    _created_lr_scheduler: bool

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        global_batch: int,
        threads: int = 1,
        buffer_reductions: Mapping[str, str] | None = None,
        check_repeatable: bool = True,
        record: str | Path | None = None,
        trace_step: int | None = None,
        **options: Any,
    ) -> None:
        args = copy.copy(args) if args else TrainingArguments("tmp_trainer")
        trainer_checks.refuse_options(args)
        # `Steps` counts the tokens, and adds the gradients where DDP would average them.
        args.average_tokens_across_devices = False
        super().__init__(model, args, *others, **options)
        self.global_batch, self.threads = global_batch, threads
        self._steps_options: dict[str, Any] = {"record": record, "trace_step": trace_step}
        self._steps_options["buffer_reductions"] = buffer_reductions
        self._steps_options["check_repeatable"] = check_repeatable
        self._loading_from: str | None = None
        self.ledger: list[dict[str, Any]] = []
        """As for `Steps`."""

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.global_batch

    @property
    def _order_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _plan(self) -> dict[str, Any]:
        """Return what has to stay the same for a resumed run to take the same samples."""
        return {
            "global_batch": self.global_batch,
            "per_device_train_batch_size": self.args.per_device_train_batch_size,
            "the seed": self._order_seed,
            "train_sampling_strategy": self.args.train_sampling_strategy,
            "the dataset's length": len(self.train_dataset),
        }

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            Path(output_dir, trainer_checks.PLAN_FILE).write_text(json.dumps(self._plan()))
            trainer_weights.save_checksums(self.model, Path(output_dir))

    def _load_from_checkpoint(self, checkpoint: str, *others: Any, **options: Any) -> None:
        self._loading_from = checkpoint
        super()._load_from_checkpoint(checkpoint, *others, **options)
        trainer_weights.verify(self.model, Path(checkpoint))
        self._loading_from = None

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """The Trainer calls this after a resume, and after it has loaded the best model."""
        folder = Path(self._loading_from or self.state.best_model_checkpoint)
        trainer_weights.load_the_missing(self.model, folder, load_result.missing_keys)

    def _count(self, batch: Any) -> Any:
        return self._get_num_items_in_batch([batch], torch.device("cpu")) or 0

    def _begin(self, checkpoint: str | None, trial: Any) -> Steps:
        args, loader = self.args, self.get_train_dataloader()
        plan = StepPlan(len(loader.dataset), self.global_batch, args.per_device_train_batch_size)
        per_epoch = max(1, plan.steps_per_epoch)
        last = math.ceil(args.num_train_epochs * per_epoch)
        last = args.max_steps if args.max_steps > 0 else last
        self._init_training_state(last, per_epoch, math.ceil(last / per_epoch), checkpoint, trial)
        # For evaluation, accelerate places the model and sets up autocast, and adds no DDP.
        self.model_wrapped = self.accelerator.prepare_model(self.model, evaluation_mode=True)
        steps = Steps(
            self.model,
            loader.dataset,
            global_batch=plan.global_batch,
            micro_batch=plan.micro_batch,
            steps=last,
            seed=self._order_seed,
            start=self.state.global_step,
            shuffle=args.train_sampling_strategy == "random",
            collate=loader.collate_fn,
            count=self._count,
            workers=args.dataloader_num_workers,
            threads=self.threads,
            **self._steps_options,
        )
        if steps.world_size != args.world_size:
            raise TrainingError(
                f"torchrun has started {steps.world_size} ranks, and transformers sees "
                f"{args.world_size}. Without a GPU, give TrainingArguments use_cpu=True."
            )
        if self._created_lr_scheduler:  # An earlier call's, for another number of steps.
            self.lr_scheduler, self._created_lr_scheduler = None, False
        self.create_optimizer_and_scheduler(last)
        self._load_optimizer_and_scheduler(checkpoint)
        events = self.callback_handler
        events.model, events.train_dataloader = self.model, loader
        events.optimizer, events.lr_scheduler = self.optimizer, self.lr_scheduler
        self._initial_global_step = self._globalstep_last_logged = self.state.global_step
        self._tr_loss, self._total_loss_scalar = torch.tensor(0.0, device=args.device), 0.0
        self.ledger = steps.ledger
        return steps

    def _call_event(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)

    def _forward_and_backward(self, step: Step) -> None:
        items = torch.tensor(step.count, device=self.args.device) if step.count else None
        micro_batches = math.ceil(step.rows / self.args.per_device_train_batch_size)
        self.current_gradient_accumulation_steps = micro_batches
        self.current_flos += 0.0  # Ranks exchange it, so an idle one's has to be a float too.
        for done, batch in enumerate(step):
            if done:
                self._call_event("on_substep_end")
            labels = batch.get("labels")
            loss = self.training_step(self.model, batch, items)
            if isinstance(labels, Tensor):  # A mean over no scored token is NaN, with no gradient.
                loss = loss.where((labels != -100).any().to(loss.device) | ~loss.isnan(), 0)
            step.add(loss=loss)
            self.current_flos += float(self.floating_point_ops(batch))
        self._tr_loss += step.sums["loss"]

    def _update(self) -> tuple[Tensor, float]:
        """Return the gradient's norm before clipping, and the learning rate that was used."""
        weights = list(self.model.parameters())
        norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        if (self.args.max_grad_norm or 0) > 0:
            torch.nn.utils.clip_grads_with_norm_(weights, self.args.max_grad_norm, norm)
        self._call_event("on_pre_optimizer_step")
        self.optimizer.step()
        self._call_event("on_optimizer_step")
        lr = self._get_learning_rate()
        # Evaluation steps these two.
        if not isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR):
            self.lr_scheduler.step()
        self.model.zero_grad()
        return norm, lr

    def _end_step(self, step: Step, log_save_evaluate: Callable[[], None]) -> None:
        self._call_event("on_step_end")
        # A run that resumes from an epoch's last step must not miss that epoch's evaluation.
        saves_later = step.ends_epoch and self.control.should_save
        self.control.should_save &= not saves_later
        log_save_evaluate()
        if self.control.should_epoch_stop and not step.ends_epoch:
            raise TrainingError(
                "a callback has asked to end the epoch, which would leave samples unused. "
                "Let it set should_training_stop, or remove it."
            )
        if step.ends_epoch or self.control.should_training_stop:
            self._call_event("on_epoch_end")
            self.control.should_save |= saves_later
            log_save_evaluate()

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        trainer_checks.refuse_set_up(self)
        if resume_from_checkpoint:
            trainer_checks.refuse_checkpoint(self, Path(resume_from_checkpoint), self._plan())
        steps, started, epoch = self._begin(resume_from_checkpoint, trial), time.time(), 0
        self._call_event("on_train_begin")
        if args.eval_on_start:
            self._evaluate(trial, ignore_keys_for_eval, skip_scheduler=True)
        rows = 0
        with closing(iter(steps)) as remaining:
            for step in remaining:
                if step.epoch != epoch:
                    self._call_event("on_epoch_begin")
                epoch, rows = step.epoch, rows + step.rows
                self._call_event("on_step_begin")
                self._forward_and_backward(step)
                norm, lr = self._update()
                self.state.global_step = step.number
                self.state.epoch = step.number / steps.plan.steps_per_epoch
                news = (self._tr_loss, norm, self.model, trial, epoch - 1, ignore_keys_for_eval)
                self._end_step(step, partial(self._maybe_log_save_evaluate, *news, started, lr))
                if self.control.should_training_stop and step.number < len(steps):
                    break
        # The Trainer takes the whole run's samples, and scales them to the steps of this call.
        taken = max(1, self.state.global_step - self._initial_global_step)
        return self._finalize_training(trial, rows * len(steps) / taken, started)

    def evaluation_loop(self, dataloader: Any, *others: Any, **options: Any) -> Any:
        with SharedEvaluation(self, dataloader) as batches:
            return super().evaluation_loop(batches, *others, **options)
