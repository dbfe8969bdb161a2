"""Distributed PyTorch experiments with the same weights on any number of ranks."""

from typing import Any

from everyrank.utils.installation import version as _version
from everyrank.utils.lazy import lazy_exports

_PUBLIC = {
    "Clip": "everyrank.utils.panels",
    "DatasetKind": "everyrank.data.sources.settings",
    "EmbeddingTask": "everyrank.tasks.embedding",
    "EveryrankError": "everyrank.utils.errors",
    "ExactTrainer": "everyrank.integrations.exact_trainer",
    "Experiment": "everyrank.tasks.settings",
    "FineTuningTask": "everyrank.tasks.specialized",
    "FollowUp": "everyrank.tasks.settings",
    "Item": "everyrank.data.sources.base",
    "Loss": "everyrank.tasks.base",
    "Mean": "everyrank.tasks.base",
    "PackedTask": "everyrank.tasks.specialized",
    "Panel": "everyrank.utils.panels",
    "Picture": "everyrank.utils.panels",
    "Predictions": "everyrank.tasks.predictions",
    "Reader": "everyrank.data.sources.base",
    "Rejected": "everyrank.data.sources.base",
    "RolloutTask": "everyrank.tasks.specialized",
    "SNAKEFILE": "everyrank.utils.installation",
    "Settings": "everyrank.utils.settings",
    "ShardDataset": "everyrank.data.shards.reader",
    "ShardStream": "everyrank.data.shards.stream",
    "Source": "everyrank.data.sources.base",
    "Steps": "everyrank.core.steps",
    "Task": "everyrank.tasks.base",
    "accompany": "everyrank.tasks.piano.accompaniment.player",
    "accuracy_reward": "everyrank.tasks.grpo.rewards",
    "collate": "everyrank.data.shards.stream",
    "load_model": "everyrank.train.loading",
    "load_study": "everyrank.study.loading",
    "load_tables": "everyrank.report.table_files",
    "run_study": "everyrank.workflow.from_python",
    "weights_hash": "everyrank.core.replicas",
}
__all__ = list(_PUBLIC)
_look_up = lazy_exports(__name__, _PUBLIC)


def __getattr__(name: str) -> Any:
    return _version() if name == "__version__" else _look_up(name)
