"""The shipped examples on text, with tiny random models."""

import csv
import runpy

import torch
import yaml
from helpers import ROOT, sharded_study, steps_of, train_here
from transformers import BertConfig, BertModel

from everyrank.cli.parser import main
from everyrank.tasks.lm.scratch import byte_tokenizer


def shipped(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "examples").symlink_to(ROOT / "examples")
    study = yaml.safe_load((ROOT / f"config/{name}.yaml").read_text())
    (experiment,) = study["experiments"].values()
    return study["datasets"], experiment | {"steps": 2, "epochs": None, "parity_steps": 0}


def test_the_text_classifier_predicts_for_rows_without_labels(tmp_path, monkeypatch):
    datasets, experiment = shipped("text_classifier", tmp_path, monkeypatch)
    runpy.run_path("examples/text_classifier.py")["write_reviews"](tmp_path / "data/reviews")
    tokenizer, sizes = byte_tokenizer(), {"hidden_size": 8, "intermediate_size": 8}
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("bert")
    torch.manual_seed(0)
    config = BertConfig(vocab_size=257, num_hidden_layers=1, num_attention_heads=1, **sizes)
    BertModel(config).save_pretrained("bert")
    experiment["model"]["name"] = "./bert"
    study = sharded_study(tmp_path, datasets, {"e": experiment})
    assert 0 < train_here(study)["metrics"]["test_accuracy"] < 1
    main(["predict", str(study.run("e").folder), "data/reviews/unlabelled.csv", "--out", "p.csv"])
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert [row["prediction"] in ("negative", "positive") for row in rows] == [True, True]


def test_the_study_with_custom_rewards_runs(tmp_path, monkeypatch, tiny):
    datasets, experiment = shipped("own_reward", tmp_path, monkeypatch)
    example = runpy.run_path("examples/city_rewards.py")
    example["write_prompts"](tmp_path / "data/cities.jsonl")
    assert [example["word_f1"](text, "Rome") for text in ("Rome.", "It is Rome", "Oslo")] == [
        1,
        0.5,
        0,
    ]
    experiment["model"]["name"] = str(tiny)
    study = sharded_study(tmp_path, datasets, {"e": experiment | {"max_test_samples": 2}})
    assert "best_validation_reward_exact" in train_here(study)["metrics"]
    assert {"reward_word_f1", "reward_exact"} <= steps_of(study, "e")[0].keys()
