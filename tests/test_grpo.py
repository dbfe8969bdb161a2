"""GRPO on a tiny random Qwen3: sampling, the loss and every strategy."""

import json
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from helpers import (
    DIGITS_REWARD,
    ROOT,
    checks_of,
    flip_byte,
    on_ranks,
    result_of,
    run,
    sharded_study,
    snakemake,
    steps_of,
    write_songs,
)
from peft import PeftModel
from safetensors.torch import load_file
from scipy import stats
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from everyrank import load_tables
from everyrank.errors import StudyError
from everyrank.report.evidence import Evidence
from everyrank.report.page import write_report
from everyrank.study.digests import resume_digest
from everyrank.study.provenance import starting_point
from everyrank.tasks.grpo import objective
from everyrank.tasks.grpo.settings import Grpo
from everyrank.tasks.grpo.task import GrpoTask, wilson_interval
from everyrank.training.accelerate import refuse_conflicting_config

END, END_OF_TURN = 1, 2
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ '=' if enable_thinking else '= ' }}"
)


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model that ends with either of two tokens, of which its tokenizer knows only one."""
    folder = tmp_path_factory.mktemp("tiny")
    letters = ["<unk>", "<end>", "<turn>", *"0123456789Whatis +?="]
    inner = Tokenizer(models.BPE({t: n for n, t in enumerate(letters)}, [], unk_token="<unk>"))
    inner.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", pad_token="<unk>"
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = Qwen3Config(vocab_size=len(letters), initializer_range=0.1, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = [END, END_OF_TURN]
    model.save_pretrained(folder)
    (folder / "reward.py").write_text(DIGITS_REWARD)
    return folder


def experiment(tiny, model=(), **settings):
    rewards = {f"{tiny}/reward.py:digits": 1, "accuracy": 1}
    own = {"name": str(tiny), "group_size": 4, "max_new_tokens": 12, "kl": 0.1, "rewards": rewards}
    sizes = {"global_batch": 5, "micro_batch": 2, "max_samples": 11, "max_test_samples": 5}
    base = {"task": "grpo", "dataset": "sums", "epochs": 2, "optimizer": {"lr": 3e-3}}
    return base | sizes | {"model": own | dict(model)} | settings


def task_of(tiny, **model):
    return GrpoTask(Grpo.model_validate(experiment(tiny, model)), {})


def study_of(folder, experiments):
    return sharded_study(folder, {"sums": {"kind": "prompts", "source": "sums"}}, experiments)


def weights_of(study, name):
    return load_file(study.run(name).folder / "model.safetensors")


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny):
    alone = {
        "one": experiment(tiny, {"lora": {"merge": True}}),
        "silent": experiment(tiny, {"rewards": {"format": 1}, "max_new_tokens": 1, "kl": 0}),
        "full": experiment(tiny, {"lora": False, "kl": 0}),
    }
    shared = {name: experiment(tiny, strategy=name) for name in ("exact", "ddp", "fsdp")}
    study = study_of(tmp_path_factory.mktemp("grpo"), alone | shared)
    (study.layout.root / "output").write_text(on_ranks(1, study, *alone))
    on_ranks(2, study, *shared)
    return study


def test_parity_says_when_it_had_no_gradient_to_compare(lab):
    details = [checks_of(result_of(lab, name))["parity"]["detail"] for name in ("silent", "one")]
    assert ["every gradient was zero" in detail for detail in details] == [True, False]


def test_a_checkpoint_belongs_to_the_content_of_its_base_model(lab, tiny):
    settings, result = lab.run("one").settings, result_of(lab, "one")

    def digest():
        return resume_digest(settings, result["data_fingerprint"], starting_point(settings, None))

    assert digest() == result["resume_digest"]
    flip_byte(tiny / "model.safetensors", -1)
    changed = digest()
    flip_byte(tiny / "model.safetensors", -1)
    assert changed != result["resume_digest"]
    assert result["environment"]["peft"] == version("peft")


SAMPLES = [
    {"__key__": str(n), "question": f"What is {a} + 2?", "answer": str(a + 2)}
    for n, a in enumerate((1, 1000, 15))
]


def rolled_out(task, model, samples=SAMPLES, step=1):
    with torch.no_grad():
        return task.roll_out(model, task.make_batch(samples, True), step)


def test_completions_stop_at_either_end_token_and_carry_their_own_probabilities(tiny):
    task = task_of(tiny, group_size=16, temperature=0.8)
    model = task.build_model()
    batch = rolled_out(task, model)
    lengths = batch["mask"].sum(1)
    last = batch["tokens"].gather(1, lengths[:, None] - 1)[:, 0]
    assert set(last[batch["ended"]].tolist()) == {END, END_OF_TURN}
    assert set(lengths[~batch["ended"]].tolist()) == {12}
    is_end = (batch["tokens"] == END) | (batch["tokens"] == END_OF_TURN)
    assert torch.equal((is_end & batch["mask"]).sum(1), batch["ended"].long())
    scored = objective.log_probabilities(model, batch, 0.8)
    torch.testing.assert_close(scored[batch["mask"]], batch["sampled"][batch["mask"]])


@pytest.mark.parametrize("length", [1, 12])
def test_sharing_a_prompt_changes_neither_scores_nor_gradients(tiny, length):
    task = task_of(tiny, lora=False, kl=0, max_new_tokens=length)
    model = task.build_model()
    batch = rolled_out(task, model)
    shared, alone = objective.log_probabilities(model, batch, 0.8), []
    for row, tokens in enumerate(batch["tokens"]):
        prompt = batch["prompts"][row // 4][batch["prompt_mask"][row // 4].bool()]
        logits = model(torch.cat([prompt, tokens])[None]).logits[0, len(prompt) - 1 : -1]
        alone.append((logits / 0.8).log_softmax(1)[range(len(tokens)), tokens])
    both, upstream = (shared, torch.stack(alone)), torch.randn_like(shared)
    torch.testing.assert_close(*both)
    gradients = (torch.autograd.grad(scores, list(model.parameters()), upstream) for scores in both)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_sampling_depends_on_prompt_and_step_but_not_on_neighbours(tiny):
    task = task_of(tiny)
    model = task.build_model()

    def first_group(samples, step):
        batch = rolled_out(task, model, samples, step)
        return batch["tokens"][:4][batch["mask"][:4]].tolist()

    assert first_group(SAMPLES, 1) == first_group(SAMPLES[:1], 1) != first_group(SAMPLES, 2)


def test_greedy_answers_are_those_of_transformers(tiny):
    task = task_of(tiny, lora=False, kl=0)
    model = task.build_model()
    examples = task.evaluate(model, task.make_batch(SAMPLES, False))["examples"]
    for sample, example in zip(SAMPLES, examples, strict=True):
        prompt = task.make_batch([sample], False)["prompts"]
        theirs = model.generate(prompt, do_sample=False, max_new_tokens=12)[0, prompt.shape[1] :]
        said = [token for token in theirs.tolist() if token != END_OF_TURN]
        assert example["completion"] == task.tokenizer.decode(said, skip_special_tokens=True)


def test_thinking_reaches_the_chat_template(tiny):
    widths = [
        task_of(tiny, thinking=on).make_batch(SAMPLES, False)["prompts"].shape[1]
        for on in (True, False)
    ]
    assert widths[0] + 1 == widths[1]


def test_the_interval_is_wilsons():
    expected = stats.binomtest(7, 80).proportion_ci(method="wilson")
    assert wilson_interval(7 / 80, 80) == pytest.approx(expected, rel=1e-5)


def test_exact_gives_the_same_adapter_on_one_rank_and_two(lab):
    one, two = (lab.run(name).folder / "adapter_model.safetensors" for name in ("one", "exact"))
    assert one.read_bytes() == two.read_bytes()
    assert steps_of(lab, "one") == steps_of(lab, "exact")


def assert_follows(study, name, reference_study, reference):
    checks = checks_of(result_of(study, name))
    assert [check["passed"] for check in checks.values()] == [True] * 3, checks
    expected = steps_of(reference_study, reference)
    assert steps_of(study, name) == [pytest.approx(step, rel=2e-3, abs=1e-5) for step in expected]
    expected_weights = weights_of(reference_study, reference)
    torch.testing.assert_close(weights_of(study, name), expected_weights, rtol=0, atol=5e-4)


@pytest.mark.parametrize("strategy", ["exact", "ddp", "fsdp"])
def test_each_strategy_passes_parity_and_follows_one_process(lab, strategy):
    assert_follows(lab, strategy, lab, "one")


def test_peft_loads_the_adapter_and_the_merged_model_agrees(lab, tiny):
    folder, prompt = lab.run("one").folder, torch.tensor([[3, 4, 5]])
    base = AutoModelForCausalLM.from_pretrained(tiny)
    before = base(prompt).logits
    adapted = PeftModel.from_pretrained(base, folder)(prompt).logits
    assert (adapted - before).abs().max() > 0.01
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged")(prompt).logits
    torch.testing.assert_close(merged, adapted, rtol=0, atol=1e-4)
    result = result_of(lab, "one")
    assert (result["status"], result["output_dir"]) == ("finished", str(folder))
    tuned = AutoModelForCausalLM.from_pretrained(lab.run("full").folder)(prompt).logits
    assert (tuned - before).abs().max() > 0.01


def test_a_run_without_signal_says_so_early_with_the_cause(lab):
    output = (lab.layout.root / "output").read_text()
    assert output.count("no reward signal in 3 steps") == 1
    assert "raise model.max_new_tokens" in output


def test_tables_and_report(lab):
    write_report(Evidence.gather(lab))
    tables = load_tables(lab.layout.root)
    steps = tables["steps"].query("experiment == 'one'")
    assert (
        steps[["reward", "kl", "completion_length", "cut_off", "no_signal"]].notna().all(axis=None)
    )
    assert (steps["completion_length"] * steps["rows"] * 4).round().tolist() == steps[
        "count"
    ].tolist()
    assert tables["runs"][["initial_test_accuracy", "test_accuracy_ci_high"]].notna().all(axis=None)
    assert "What is " in lab.layout.report.read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3"}, "asks for strategy: zero3"),
        ({"USE_DEEPSPEED": "true", "DEEPSPEED_CONFIG_FILE": "ds.json"}, "does not read"),
        ({"USE_DEEPSPEED": "true", "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"}, "offload"),
        ({"USE_FSDP": "true"}, "asks for strategy: fsdp"),
        ({"MIXED_PRECISION": "fp16"}, "asks for precision: fp16"),
    ],
)
def test_an_accelerate_config_is_never_ignored(monkeypatch, config, message):
    for key, value in config.items():
        monkeypatch.setenv(f"ACCELERATE_{key}", value)
    with pytest.raises(StudyError, match=message):
        refuse_conflicting_config(Grpo(task="grpo", dataset="sums", strategy="zero2"))


@pytest.mark.slow
@needs("deepspeed")
def test_zero_stages_follow_one_process_and_resume(lab, tiny, tmp_path):
    llama = {"width": 32, "heads": 4, "feed_forward": 48, "max_seq_len": 24, "tie_embeddings": True}
    piano = {"task": "piano", "dataset": "songs", "steps": 20, "model": llama, "clip_norm": 0.5}
    piano |= {"global_batch": 9, "micro_batch": 2, "checkpoint_every": 8}
    silent = {"rewards": {"format": 1}, "kl": 0}
    variants = {
        f"{stage}{'_offload' * offload}": {"strategy": stage, "offload": offload}
        for stage in ("zero2", "zero3")
        for offload in (False, True)
    }
    experiments = {"piano": piano, "silent": experiment(tiny, silent, strategy="zero3")}
    for name, variant in variants.items():
        experiments |= {name: experiment(tiny, **variant), f"piano_{name}": piano | variant}
    datasets = {"sums": {"kind": "prompts", "source": "sums"}}
    datasets["songs"] = {"kind": "midi", "source": write_songs(tmp_path / "songs")}
    study = sharded_study(tmp_path, datasets, experiments)
    on_ranks(2, study, *experiments)
    for name in variants:
        assert_follows(study, name, lab, "one")
        assert_follows(study, f"piano_{name}", study, "piano")
    assert all(step["no_signal"] == 1 for step in steps_of(study, "silent"))
    adapter = load_file(study.run("zero3").folder / "adapter_model.safetensors")
    assert min(tensor.abs().sum() for tensor in adapter.values()) > 0

    (checkpoint,) = study.run("piano_zero3").folder.glob("checkpoints/step-00000008-*")
    resumed = {
        s: piano | {"strategy": s, "resume_from": checkpoint} for s in ("zero2", "zero3", "exact")
    }
    later = sharded_study(tmp_path / "later", datasets, resumed)
    on_ranks(3, later, *resumed)
    for name in resumed:
        assert_follows(later, name, study, "piano")


@pytest.mark.slow
@needs("deepspeed")
def test_the_script_starts_under_accelerate_launch(tiny, tmp_path):
    study = study_of(
        tmp_path, {name: experiment(tiny, strategy=name) for name in ("exact", "zero3")}
    )
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"]
    launch += ["--use_deepspeed", "--zero_stage=3", "--main_process_ip=127.0.0.1"]
    launch += ["--main_process_port=29733", ROOT / "scripts/train.py", study.files[0]]
    assert "a step has 5 rows" in run(*launch, "zero3").stdout
    assert result_of(study, "zero3")["world_size"] == 2
    assert "make the two agree" in run(*launch, "exact", check=False).stdout


@pytest.mark.slow
@needs("trl")
def test_loss_and_gradients_are_trls(tiny, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    task = task_of(tiny, temperature=0.9)
    model = task.build_model()
    batch = rolled_out(task, model)
    torch.manual_seed(0)
    with torch.no_grad():  # Away from the sampled policy, so that clipping and KL both act.
        for parameter in model.parameters():
            parameter.add_(parameter.requires_grad * 0.02 * torch.randn_like(parameter))
    ratios = (objective.log_probabilities(model, batch, 0.9) - batch["sampled"])[
        batch["mask"]
    ].exp()
    assert ratios.min() < 0.8 < 1.2 < ratios.max()
    ours = task.loss(model, batch).total / task.count(batch, 3)

    options = {
        "beta": 0.1,
        "temperature": 0.9,
        "num_generations": 4,
        "use_cpu": True,
        "bf16": False,
    }
    config = GRPOConfig(tmp_path, per_device_train_batch_size=12, report_to="none", **options)
    prompts = Dataset.from_dict({"prompt": ["x"] * 12})
    trainer = GRPOTrainer(model, lambda **_: [0], config, prompts, processing_class=task.tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "prompt_ids": batch["prompts"].repeat_interleave(4, 0),
        "prompt_mask": batch["prompt_mask"].repeat_interleave(4, 0),
        "completion_ids": batch["tokens"],
        "completion_mask": batch["mask"].long(),
        "advantages": batch["advantages"],
        "old_per_token_logps": batch["sampled"],
        "ref_per_token_logps": batch["reference"],
        "num_items_in_batch": batch["mask"].sum(),
    }
    theirs = trainer._compute_loss(model, inputs)
    trainable = [p for name, p in model.named_parameters() if "default" in name]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, trainable) for loss in (ours, theirs)))


@pytest.mark.slow
@needs("tensorboard")
@needs("wandb")
def test_trackers_get_the_steps(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    mlp = {"task": "mlp", "dataset": "rows", "epochs": 3, "trackers": ["tensorboard", "wandb"]}
    study = sharded_study(tmp_path, {"rows": {"kind": "table", "source": "demo-table"}}, {"e": mlp})
    on_ranks(2, study, "e")
    folder, losses = study.run("e").folder, [step["loss"] for step in steps_of(study, "e")]
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert all(json.dumps(loss).encode()[:12] in log.read_bytes() for loss in losses)


@pytest.mark.slow
def test_the_first_steps_of_the_shipped_study_improve_held_out_sums(tmp_path):
    (tmp_path / "grpo.yaml").write_text((ROOT / "config/grpo.yaml").read_text())
    snakemake(
        tmp_path / "grpo.yaml",
        "--config",
        "experiments={grpo: {steps: 12, parity_steps: 1}}",
    )
    (result,) = load_tables(tmp_path / "results/grpo")["runs"].itertuples()
    assert result.test_accuracy > result.initial_test_accuracy_ci_high
