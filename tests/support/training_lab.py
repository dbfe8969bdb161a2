"""One study of many runs on 1 to 4 real ranks, which several test files look at."""

import re

import pytest
from helpers import (
    ROOT,
    on_ranks,
    sharded_study,
    write_idx,
    write_songs,
)
from safetensors.torch import load_file

from everyrank import ShardDataset
from everyrank.core.seeding import seed_everything
from everyrank.data.mixtures import dataset_folders, read_dataset
from everyrank.tasks.loading import load_task

# 120 training images make two steps of five micro-batches and a short one of two.
CNN = {"task": "cnn", "dataset": "images", "global_batch": 53, "micro_batch": 11, "epochs": 2}
LLAMA = {"width": 32, "layers": 2, "heads": 4, "feed_forward": 48, "max_seq_len": 24}
PIANO = {
    "task": "piano",
    "dataset": "songs",
    "global_batch": 9,
    "micro_batch": 2,
    "steps": 20,
    "clip_norm": 0.5,
    "schedule": {"warmup_steps": 3},
    "model": LLAMA | {"dropout": 0.1, "transpose": 3, "tie_embeddings": True},
}
MLP = {"task": "mlp", "dataset": "rows", "global_batch": 8, "micro_batch": 3, "epochs": 10}
SPLIT = {"tensor_parallel": 2}
RECOMPUTED = {"model": PIANO["model"] | {"activation_checkpointing": True}}
LONG_ROWS = PIANO | {"steps": 3, "model": RECOMPUTED["model"] | {"max_seq_len": 256}}
PLAIN_SGD = {"optimizer": {"name": "sgd", "lr": 0.1, "weight_decay": 0}, "clip_norm": 0.3}
THREE_SPLITS = {"train": 0.6, "validation": 0.2, "test": 0.2}
WORLD_SIZES = (1, 2, 3, 4)

JOBS = {
    size: {f"cnn_{size}": CNN, f"piano_{size}": PIANO, f"mlp_{size}": MLP} for size in WORLD_SIZES
}
JOBS[1] |= {
    "cnn_other_seed": CNN | {"seed": 7},
    "piano_other_seed": PIANO | {"seed": 7},
    "piano_other_test_batch": PIANO | {"test_batch": 5},
    "long_rows_1": LONG_ROWS,
    "cnn_resnet": CNN | {"model": {"architecture": "resnet18"}, "epochs": None, "steps": 1},
}
JOBS[2] |= {
    "cnn_ddp": CNN | {"strategy": "ddp"},
    "cnn_fsdp": CNN | {"strategy": "fsdp"},
    "mlp_tp": MLP | SPLIT,
    "mlp_tp_bf16": MLP | SPLIT | {"precision": "bf16"},
    "mlp_auto": MLP | {"precision": "auto"},
    "piano_ddp": PIANO | {"strategy": "ddp"},
    "piano_fsdp": PIANO | {"strategy": "fsdp"} | RECOMPUTED,
    "piano_fsdp_bf16": PIANO | {"strategy": "fsdp", "precision": "bf16", "steps": 3},
    "piano_tp": PIANO | SPLIT,
    "one_step": CNN | PLAIN_SGD | {"epochs": None, "steps": 1, "model": {"dropout": [0, 0]}},
}
OWN = {"task": f"{ROOT}/examples/mesh_task.py:MeshTask", "dataset": "shapes", "steps": 3}
JOBS[2] |= {f"own_{name}": OWN | {"strategy": name} for name in ("exact", "ddp", "fsdp")}
AWKWARD = MLP | {"task": f"{ROOT}/tests/support/awkward_task.py:Awkward", "epochs": 2}
JOBS[2] |= {f"awkward_{name}": AWKWARD | {"strategy": name} for name in ("exact", "ddp", "fsdp")}
JOBS[1] |= {"awkward_transposed": AWKWARD | {"model": {"transposed": True}}}
JOBS[3] |= {"own_3": OWN, "long_rows_3": LONG_ROWS}
JOBS[3] |= {f"mlp_{name}": MLP | {"strategy": name} for name in ("ddp", "fsdp")}
JOBS[4] |= {
    "piano_2x2": PIANO | SPLIT,
    "piano_2x2_ddp": PIANO | SPLIT | {"strategy": "ddp"} | RECOMPUTED,
    "piano_2x2_fsdp": PIANO | SPLIT | {"strategy": "fsdp", "checkpoint_every": 8},
    "long_rows_2x2_fsdp": LONG_ROWS | SPLIT | {"strategy": "fsdp"},
    "mlp_2x2_ddp": MLP | SPLIT | {"strategy": "ddp"},
    "mlp_2x2_fsdp": MLP | SPLIT | {"strategy": "fsdp"},
}
# Ordinary code that once broke the promise, or ended in a traceback. Each runs on 1 rank and on 2.
ORDINARY = {
    name: {"task": f"{ROOT}/tests/support/ordinary_tasks.py:{name}", "dataset": "rows", "epochs": 2}
    | {"global_batch": 8, "micro_batch": 4}
    for name in ("IteratesASet", "DrawsInInit", "FrozenBackbone", "SharedGradients", "Lazy")
}
for name in ("TensorCount", "Bf16Weights", "ComplexWeights", "StateInUnsavedBuffer", "Prices"):
    ORDINARY[name] = ORDINARY["Lazy"] | {"task": f"{ROOT}/tests/support/ordinary_tasks.py:{name}"}
SCALED = ORDINARY["Lazy"] | {"task": f"{ROOT}/tests/support/ordinary_tasks.py:Scaled"}
for name, scale in (("Unscaled", 1), ("TinyLoss", 1e-12)):
    ORDINARY[name] = SCALED | {
        "model": {"scale": scale},
        "optimizer": {"name": "sgd", "lr": 0.1 / scale},
    }
ORDINARY["Prices"] |= {"optimizer": {"name": "sgd", "lr": 0.01}}
for size in (1, 2):
    JOBS[size] |= {f"{name}_{size}": job for name, job in ORDINARY.items()}
for name in ("SharedGradients", "Prices"):
    JOBS[2][f"{name}_ddp"] = ORDINARY[name] | {"strategy": "ddp"}
OWN_PLAN = MLP | {"task": f"{ROOT}/tests/support/ordinary_tasks.py:WithPlan", "epochs": 2}
JOBS[1]["own_plan_whole"], JOBS[2]["own_plan_split"] = OWN_PLAN, OWN_PLAN | SPLIT
JOBS[2]["Prices_deferred"] = ORDINARY["Prices"]
# Wide enough for several buckets, which are sent during the last backward pass.
WIDE = ORDINARY["Lazy"] | {
    "task": f"{ROOT}/tests/support/ordinary_tasks.py:Wide",
    "global_batch": 16,
}
JOBS[1]["wide_1"], JOBS[2]["wide_2"] = WIDE, WIDE
CONTROLLED = CNN | {
    "dataset": "validated",
    "epochs": 12,
    "evaluate_every": 2,
    "freeze": "network.features.0.*",
    "ema": 0.7,
    "best_by": "ema_validation_accuracy",
    "early_stopping": {"patience": 2},
    "schedule": {"name": "linear", "warmup_steps": 2},
    "optimizer": {"groups": [{"match": "*.bias", "lr": 0.01}]},
    "model": {"augment": ["crop", "flip", "rotate"]},
}
MOMENTUM = MLP | {"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}}
MOMENTUM |= {"epochs": 3, "clip_norm": 0.1}
OWN_OPTIMIZER = ORDINARY["Lazy"] | {"task": f"{ROOT}/tests/support/ordinary_tasks.py:OwnOptimizer"}
JOBS[1] |= {"controlled_1": CONTROLLED, "momentum_1": MOMENTUM, "own_optimizer_1": OWN_OPTIMIZER}
JOBS[2] |= {"controlled_workers": CONTROLLED | {"workers": 2}}
MIXTURE = CNN | {"dataset": {"images": 0.7, "validated": 0.3}, "balance": True, "epochs": 1}
MIXTURE |= {"shares_from_step": {3: {"validated": 1}}, "parity_steps": 1}
JOBS[1]["mixture_1"], JOBS[3]["mixture_3"] = MIXTURE, MIXTURE | {"workers": 1}
BLOCKS = {
    name: ORDINARY["Lazy"] | {"task": f"{ROOT}/tests/support/block_tasks.py:{name}"}
    for name in ("Blocks", "PartlyReentrant", "PicksWhole", "ReadsWeightsWhole")
}
JOBS[1] |= BLOCKS

CONTRASTIVE = CNN | {"task": f"{ROOT}/examples/contrastive.py:Contrastive", "epochs": 1}
JOBS[1]["contrastive_1"], JOBS[3]["contrastive_3"] = CONTRASTIVE, CONTRASTIVE
JOBS[2]["contrastive_ddp"] = CONTRASTIVE | {"strategy": "ddp"}
# With `tensor_slices`, each group has to give one file. The sizes leave every kernel a tail.
SLICED_MLP = MLP | {"epochs": 2, "tensor_slices": 6, "clip_norm": 0.1, "ema": 0.5}
SLICED_MLP |= {"model": {"hidden": 42, "activation": "gelu"}}
SLICED_PIANO = PIANO | {"steps": 4, "tensor_slices": 4}
SLICED_PIANO |= {"model": RECOMPUTED["model"] | {"feed_forward": 52, "generate": {"samples": 0}}}
SLICED_OWN = OWN_PLAN | {"task": f"{ROOT}/tests/support/block_tasks.py:Attends", "tensor_slices": 2}
SLICED_LONG = LONG_ROWS | {"steps": 2, "tensor_slices": 2}
SLICED = {
    "mlp": (SLICED_MLP, [(1, 1, False), (2, 2, False), (3, 3, False), (4, 2, True)]),
    "piano": (SLICED_PIANO, [(1, 1, False), (2, 1, True), (4, 4, False), (4, 2, True)]),
    "own": (SLICED_OWN, [(1, 1, False), (4, 2, False)]),
    "long": (SLICED_LONG, [(1, 1, False), (2, 2, False)]),
}
"""Each with its world sizes, `tensor_parallel` and `shard_weights`."""
for name, (job, layouts) in SLICED.items():
    for size, split, sharded in layouts:
        layout = {"tensor_parallel": split, "shard_weights": sharded, "parity_steps": 1}
        JOBS[size][f"sliced_{name}_{size}x{split}"] = job | layout

SHARDED = {
    1: ["piano_1"],
    2: ["cnn_1", "piano_1", "awkward_exact", "own_optimizer_1", "wide_1", *BLOCKS]
    + [f"{name}_1" for name in ORDINARY if name not in ("IteratesASet", "DrawsInInit", "Unscaled")],
    3: ["piano_1", "mlp_1", "momentum_1", "controlled_1", "own_exact", "long_rows_1"],
    4: ["cnn_1", "piano_tp", "mlp_tp"],
}
"""The runs that are trained again with `shard_weights`, on each number of ranks."""
for size, names in SHARDED.items():
    for name in names:
        (whole,) = (jobs[name] for jobs in JOBS.values() if name in jobs)
        JOBS[size][f"{name}_sharded_{size}"] = whole | {"shard_weights": True, "parity_steps": 1}
# These are stopped on each number of ranks, and carry on with the next, sharded or not.
RELAYS = {"piano_relay": PIANO, "controlled_relay": CONTROLLED, "sliced_relay": SLICED_MLP}
LEGS = {
    1: ["piano_relay@4", "controlled_relay+@1", "sliced_relay@1"],
    2: ["piano_relay+@9", "controlled_relay@3", "sliced_relay*2@2"],
    3: ["piano_relay+@14", "controlled_relay+@5", "sliced_relay*3@3"],
    4: ["piano_relay", "controlled_relay+", "sliced_relay*2"],
}
HEALTHY = [*RELAYS] + [name for jobs in JOBS.values() for name in jobs]
JOBS[2] |= {
    "dropped_sample": CNN,
    "repeated_sample": CNN,
    "repeated_tokens": PIANO,
    "skipped_all_reduce": MLP | {"global_batch": 13, "cross_check_every": 0},
    "sum_for_mean": CNN | {"strategy": "ddp"},
    "drifting_buffer": CNN,
    "nan_exact": CNN,
    "nan_ddp": CNN | {"strategy": "ddp"},
    "nan_fsdp": CNN | {"strategy": "fsdp"},
    "overflow": CNN,
    "blocks_by_rank": BLOCKS["Blocks"] | {"shard_weights": True},
    "lone_row": CNN
    | {"global_batch": 17, "micro_batch": 17, "model": {"architecture": "resnet18"}},
    "small_images": CNN | {"model": {"architecture": "squeezenet1_1"}},
}


_TESTS_WORTH_TRAINING_ALL = 8


class Lab:
    """The study, which trains a run when a test first asks for it or for its log."""

    def __init__(self, study):
        self._study, self._logs = study, {}

    def __getattr__(self, name):
        return getattr(self._study, name)

    def train(self, names):
        names = set(names) - self._logs.keys()
        for size, jobs in JOBS.items():
            legs = [leg for leg in LEGS[size] if re.match(r"\w+", leg)[0] in names]
            if wanted := [name for name in jobs if name in names] + legs:
                log = on_ranks(size, self._study, *wanted)
                self._logs |= {re.match(r"\w+", name)[0]: log for name in wanted}

    def run(self, name):
        self.train([name])
        return self._study.run(name)

    def log_of(self, name):
        self.train([name])
        return self._logs[name]

    def error_of(self, name, rank=0):
        self.train([name])
        path = self._study.layout.root / f"{name}.rank{rank}.error"
        return path.read_text() if path.exists() else ""


@pytest.fixture(scope="session")
def training(tmp_path_factory, request):
    """Starting ranks is the slow part, so a whole suite trains all runs in four launches."""
    folder = tmp_path_factory.mktemp("training")
    write_idx(folder / "images")
    write_idx(folder / "others", seed=1)
    datasets = {
        "images": {"kind": "images", "source": folder / "images", "shard_samples": 50},
        "validated": {"kind": "images", "source": folder / "others", "split": THREE_SPLITS},
        "songs": {"kind": "midi", "source": write_songs(folder / "songs")},
        "rows": {"kind": "table", "source": "demo-table"},
        "shapes": {"kind": "meshes", "source": "demo-meshes"},
    }
    experiments = {name: job for jobs in JOBS.values() for name, job in jobs.items()}
    lab = Lab(sharded_study(folder, datasets, experiments | RELAYS))
    users = sum("training" in test.fixturenames for test in request.session.items)
    if users >= _TESTS_WORTH_TRAINING_ALL:
        lab.train(lab.experiments)
    return lab


def weights_of(study, name):
    return load_file(study.run(name).folder / "model.safetensors")


def task_of(study, name):
    settings = study.run(name).settings
    data = study.data_of(study.run(name))
    task = load_task(settings, read_dataset(data, settings.dataset)["info"])
    seed_everything(settings.seed, "first weights")
    first, *_ = dataset_folders(data, settings.dataset).values()
    return task, task.build_model(), ShardDataset(first / "train")
