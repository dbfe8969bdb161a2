"""Distributed PyTorch experiments with the same weights on any number of ranks."""

from everyrank.exports import on_first_use
from everyrank.released import names as _released_names

__version__ = "0.1.0"

_PUBLIC = {
    "Clip": "everyrank.panels",
    "DatasetKind": "everyrank.sources.settings",
    "EveryrankError": "everyrank.errors",
    "ExactTrainer": "everyrank.trainer.exact_trainer",
    "Experiment": "everyrank.tasks.settings",
    "FollowUp": "everyrank.tasks.settings",
    "Item": "everyrank.sources.base",
    "Loss": "everyrank.tasks.base",
    "Mean": "everyrank.tasks.base",
    "Panel": "everyrank.panels",
    "Picture": "everyrank.panels",
    "Reader": "everyrank.sources.base",
    "Rejected": "everyrank.sources.base",
    "SNAKEFILE": "everyrank.installation",
    "Settings": "everyrank.settings",
    "ShardDataset": "everyrank.shards.reader",
    "ShardStream": "everyrank.shards.stream",
    "Source": "everyrank.sources.base",
    "Steps": "everyrank.exact.steps",
    "Task": "everyrank.tasks.base",
    "accuracy_reward": "everyrank.tasks.grpo.rewards",
    "collate": "everyrank.shards.stream",
    "load_model": "everyrank.using.loading",
    "load_study": "everyrank.study.loading",
    "load_tables": "everyrank.report.table_files",
    "weights_hash": "everyrank.exact.joining",
}
__all__ = list(_PUBLIC)
__getattr__ = on_first_use(__name__, _PUBLIC)
_released_names.install()
