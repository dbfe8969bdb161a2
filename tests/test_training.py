"""The promise, the strategies and the checks, on real ranks."""

import json

import pytest
import torch
from helpers import (
    ROOT,
    checks_of,
    on_ranks,
    result_of,
    sharded_study,
    steps_of,
    write_idx,
    write_songs,
)
from safetensors.torch import load_file
from torch.nn import functional

from everyrank import ShardDataset
from everyrank.exact.seeding import seed_everything
from everyrank.own_code import load_reference
from everyrank.tasks.loading import load_task
from everyrank.training import checkpoints
from everyrank.training.batches import Timetable, read_rows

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
AWKWARD = MLP | {"task": f"{ROOT}/tests/awkward_task.py:Awkward", "epochs": 2}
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
HEALTHY = [name for jobs in JOBS.values() for name in jobs]
JOBS[2] |= {
    "dropped_sample": CNN,
    "repeated_sample": CNN,
    "repeated_tokens": PIANO,
    "skipped_all_reduce": MLP | {"global_batch": 13},
    "sum_for_mean": CNN | {"strategy": "ddp"},
    "drifting_buffer": CNN,
    "nan_exact": CNN,
    "nan_ddp": CNN | {"strategy": "ddp"},
    "nan_fsdp": CNN | {"strategy": "fsdp"},
    "overflow": CNN,
    "lone_row": CNN
    | {"global_batch": 17, "micro_batch": 17, "model": {"architecture": "resnet18"}},
    "small_images": CNN | {"model": {"architecture": "squeezenet1_1"}},
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    write_idx(folder / "images")
    datasets = {
        "images": {"kind": "images", "source": folder / "images", "shard_samples": 50},
        "songs": {"kind": "midi", "source": write_songs(folder / "songs")},
        "rows": {"kind": "table", "source": "demo-table"},
        "shapes": {"kind": "meshes", "source": "demo-meshes"},
    }
    experiments = {name: job for jobs in JOBS.values() for name, job in jobs.items()}
    study = sharded_study(folder, datasets, experiments)
    for size, jobs in JOBS.items():
        (folder / f"{size}.log").write_text(on_ranks(size, study, *jobs))
    return study


def weights_of(study, name):
    return load_file(study.run(name).folder / "model.safetensors")


def task_of(study, name):
    settings = study.run(name).settings
    data = study.layout.data(settings.dataset)
    task = load_task(settings, json.loads((data / "dataset.json").read_text())["info"])
    seed_everything(settings.seed, "first weights")
    return task, task.build_model(), ShardDataset(data / "train")


@pytest.mark.parametrize("task", ["cnn", "piano", "mlp"])
def test_exact_gives_the_same_bytes_steps_and_metrics_at_every_world_size(lab, task):
    names = [f"{task}_{size}" for size in WORLD_SIZES]
    assert [result_of(lab, name)["world_size"] for name in names] == list(WORLD_SIZES)
    assert len({(lab.run(name).folder / "model.safetensors").read_bytes() for name in names}) == 1
    for name in names[1:]:
        assert steps_of(lab, name) == steps_of(lab, names[0])
        assert result_of(lab, name)["evaluations"] == result_of(lab, names[0])["evaluations"]
    assert len({step["rows"] for step in steps_of(lab, names[0])}) == 2, "a last step is short"


@pytest.mark.parametrize("size", WORLD_SIZES)
def test_no_library_warns_during_a_run(lab, size):
    log = (lab.files[0].parent / f"{size}.log").read_text()
    assert "finished, weights" in log
    assert [line for line in log.splitlines() if "Warning: " in line] == []


def test_a_users_own_task_gets_the_same_bits(lab):
    assert len({result_of(lab, name)["weights_sha256"] for name in ("own_exact", "own_3")}) == 1


def test_a_weights_layout_in_memory_changes_nothing(lab):
    torch.testing.assert_close(*(weights_of(lab, f"awkward_{n}") for n in ("transposed", "exact")))


def test_a_metric_with_its_own_count_is_averaged_in_evaluation(lab):
    assert result_of(lab, "awkward_exact")["metrics"]["test_three"] == 3


def test_a_checkpoint_with_numbers_for_keys_counts_as_whole(lab):
    (folder,) = lab.run("awkward_exact").folder.glob("checkpoints/step-*")
    assert checkpoints.verify(folder)["history"]["evaluations"][-1]["test_by_class"]["11"] == 0.5


@pytest.mark.parametrize(
    ("job", "cause"),
    [("lone_row", "step 8 ends with a micro-batch of one row"), ("small_images", "of 12 x 12")],
)
def test_a_model_that_cannot_take_the_data_is_refused_before_step_one(lab, job, cause):
    assert cause in (lab.layout.root / f"{job}.rank1.error").read_text()


def test_a_users_modules_come_before_others_of_their_name(tmp_path, monkeypatch):
    for folder in ("mine", "theirs"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "namesake.py").write_text(f"owner = {folder!r}")
    (tmp_path / "mine/task.py").write_text("from namesake import owner")
    monkeypatch.syspath_prepend(tmp_path / "theirs")
    assert load_reference(f"{tmp_path}/mine/task.py:owner") == "mine"


def test_attention_in_blocks_gets_the_same_bits(lab):
    assert len({result_of(lab, f"long_rows_{size}")["weights_sha256"] for size in (1, 3)}) == 1


def test_batch_norm_statistics_are_saved_and_count_steps(lab):
    weights = weights_of(lab, "cnn_3")
    assert weights["network.features.1.num_batches_tracked"] == len(steps_of(lab, "cnn_3")) == 6
    assert weights["network.features.1.running_mean"].abs().min() > 0


@pytest.mark.parametrize("task", ["cnn", "piano"])
def test_another_seed_gives_another_hash(lab, task):
    hashes = {result_of(lab, f"{task}_{name}")["weights_sha256"] for name in ("1", "other_seed")}
    assert len(hashes) == 2


def test_exact_keeps_its_bits_across_data_parallel_sizes_with_tensor_parallel(lab):
    assert len({result_of(lab, n)["weights_sha256"] for n in ("piano_tp", "piano_2x2")}) == 1


def test_an_exact_step_is_a_plain_pytorch_step(lab):
    task, model, split = task_of(lab, "one_step")
    step, before, means = Timetable(task, split).step(1), model.state_dict(), []
    running_mean = before["network.features.1.running_mean"]
    loss = 0
    for numbers in step.micro_batches:
        batch = task.prepare(read_rows(split, step.rows, numbers), True)
        running_mean.zero_()
        part = functional.cross_entropy(model(batch["image"]), batch["label"], reduction="sum") / 53
        part.backward()
        loss += part
        means.append(running_mean * len(numbers) / 53)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    (recorded,), weights = steps_of(lab, "one_step"), weights_of(lab, "one_step")
    assert norm > 0.3, "the clipping took effect"
    assert recorded["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert recorded["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(weights[name], parameter.detach(), rtol=0, atol=1e-6)
    torch.testing.assert_close(weights["network.features.1.running_mean"], sum(means))


@pytest.fixture(scope="module")
def one_process_piano(lab):
    """Twenty steps with nothing but PyTorch's own loss, clipping and AdamW."""
    task, model, split = task_of(lab, "piano_1")
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, records = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    timetable = Timetable(task, split)
    for number, recorded in enumerate(steps_of(lab, "piano_1"), 1):
        step, total, count = timetable.step(number), 0, 0
        for slot, numbers in enumerate(step.micro_batches):
            seed_everything(42, number, slot, "prepare")
            batch = task.prepare(read_rows(split, step.rows, numbers), True)
            seed_everything(42, number, slot, "loss")
            total, count = total + task.loss(model, batch), count + (batch["targets"] >= 0).sum()
        (total / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = recorded["lr"]
        optimizer.step()
        optimizer.zero_grad()
        records.append(((total / count).item(), norm.item()))
    return records, model.state_dict()


@pytest.mark.parametrize("name", ["1", "ddp", "fsdp", "tp", "2x2", "2x2_ddp", "2x2_fsdp"])
def test_each_strategy_follows_one_process_for_twenty_steps(lab, one_process_piano, name):
    records, expected = one_process_piano
    found = [(step["loss"], step["grad_norm"]) for step in steps_of(lab, f"piano_{name}")]
    assert len(found) == 20
    torch.testing.assert_close(torch.tensor(found), torch.tensor(records), rtol=1e-4, atol=0)
    torch.testing.assert_close(weights_of(lab, f"piano_{name}"), expected, rtol=0, atol=2e-4)
    test_loss = result_of(lab, f"piano_{name}")["metrics"]["test_loss"]
    assert test_loss == pytest.approx(result_of(lab, "piano_1")["metrics"]["test_loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["tp", "ddp", "fsdp", "2x2_ddp", "2x2_fsdp"])
def test_the_split_mlp_has_the_losses_of_the_unsplit_one(lab, name):
    losses = [[step["loss"] for step in steps_of(lab, f"mlp_{n}")] for n in (name, "1")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_passes_its_checks_and_loads_in_one_process(lab, name):
    checks = checks_of(result_of(lab, name))
    assert {check: row["passed"] for check, row in checks.items()} == {
        "exactly_once": True,
        "ranks_agree": True,
        "parity": True,
    }, checks
    task_of(lab, name)[1].load_state_dict(weights_of(lab, name), strict=True)


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        ("dropped_sample", {"exactly_once"}),
        ("repeated_sample", {"exactly_once"}),
        ("repeated_tokens", {"exactly_once"}),
        ("skipped_all_reduce", {"ranks_agree", "parity"}),
        ("sum_for_mean", {"parity"}),
        ("drifting_buffer", {"ranks_agree"}),
    ],
)
def test_a_planted_fault_fails_its_check(lab, fault, failing):
    checks = checks_of(result_of(lab, fault))
    assert {name for name, check in checks.items() if not check["passed"]} == failing


def test_the_ledger_says_what_went_missing(lab):
    detail = checks_of(result_of(lab, "repeated_sample"))["exactly_once"]["detail"]
    assert "240 of 240 samples" in detail
    assert "2 missing, 2 repeated" in detail


@pytest.mark.parametrize("fault", ["nan_exact", "nan_ddp", "nan_fsdp", "overflow"])
def test_a_bad_gradient_on_one_rank_stops_all_at_that_step(lab, fault):
    for rank in (0, 1):
        assert "step 1: " in (lab.layout.root / f"{fault}.rank{rank}.error").read_text()
    assert not (lab.run(fault).folder / "result.json").exists()


def test_each_rank_records_its_part_of_each_weight(lab):
    record = json.loads((lab.run("mlp_tp").folder / "rank1.json").read_text())
    shapes = {p["name"]: (p["global_shape"], p["local_shape"]) for p in record["parameters"]}
    assert shapes == {
        "widen.weight": ([32, 16], [16, 16]),
        "widen.bias": ([32], [16]),
        "narrow.weight": ([1, 32], [1, 16]),
        "narrow.bias": ([1], [1]),
    }


def test_ranks_share_each_epoch_and_each_test_sample_counts_once(lab):
    records = [json.loads(path.read_text()) for path in lab.run("cnn_3").folder.glob("rank*.json")]
    assert [sum(r["epochs"][n]["samples"] for r in records) for n in (0, 1)] == [120, 120]
    evaluations = result_of(lab, "cnn_3")["evaluations"]
    assert [entry["test_count"] for entry in evaluations] == [30, 30]
    assert sum(map(sum, evaluations[-1]["test_confusion"])) == 30


def test_test_loss_is_per_token_over_whole_pieces_at_any_batch_size(lab):
    model = task_of(lab, "piano_1")[1]
    model.eval().load_state_dict(weights_of(lab, "piano_1"))
    losses = []
    for piece in ShardDataset(lab.layout.data("songs") / "test"):
        tokens = torch.tensor(piece["tokens"]).long()
        for inputs, targets in zip(tokens[:-1].split(24), tokens[1:].split(24), strict=True):
            logits = model(inputs[None]).logits[0]
            losses += functional.cross_entropy(logits, targets, reduction="none").tolist()
    for name in ("piano_1", "piano_other_test_batch"):
        metrics = result_of(lab, name)["metrics"]
        assert metrics["test_count"] == len(losses)
        assert metrics["test_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_idle_ranks_get_a_warning(lab):
    assert "1 of the 4 data-parallel ranks are idle" in (lab.files[0].parent / "4.log").read_text()


def test_bf16_is_used_when_asked_for_and_auto_follows_the_processor(lab):
    from everyrank.training.environment import runs_bf16_natively

    assert steps_of(lab, "mlp_tp_bf16")[0]["loss"] != steps_of(lab, "mlp_tp")[0]["loss"]
    expected = "bf16" if runs_bf16_natively(torch.device("cpu")) else "fp32"
    assert result_of(lab, "mlp_auto")["environment"]["precision"] == expected


def test_a_sharded_checkpoint_resumes_under_other_layouts(lab):
    (checkpoint,) = lab.run("piano_2x2_fsdp").folder.glob("checkpoints/step-00000008-*")
    resumed = PIANO | {"resume_from": checkpoint}
    experiments = {
        "fsdp": resumed | {"strategy": "fsdp"},
        "tp": resumed | SPLIT | {"strategy": "fsdp"},
        "exact": resumed,
        "other_seed": resumed | {"seed": 1},
    }
    datasets = {"songs": lab.document["datasets"]["songs"]}
    study = sharded_study(lab.files[0].parent / "resumed", datasets, experiments)
    on_ranks(2, study, *experiments)
    expected = weights_of(lab, "piano_2x2_fsdp")
    for name in ("fsdp", "tp", "exact"):
        assert result_of(study, name)["resumed_from_step"] == 8
        assert checks_of(result_of(study, name))["exactly_once"]["passed"]
        torch.testing.assert_close(weights_of(study, name), expected, rtol=0, atol=1e-4)
    assert "another seed" in (study.layout.root / "other_seed.rank0.error").read_text()
