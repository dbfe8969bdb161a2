"""Documents are tokenized once, in windows, into files that are audited and mapped."""

import json
import random
from unittest.mock import patch

import numpy as np
import pytest
from helpers import (
    Killed,
    checks_of,
    files_in,
    flip_byte,
    killed_after,
    sharded_study,
    train_here,
)
from lm_lab import lm_model, lm_task
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from everyrank import EveryrankError
from everyrank.cli import main
from everyrank.data.tokens import reader
from everyrank.data.tokens.writer import TokenWriter
from everyrank.study.state import StudyState
from everyrank.study.tokenizing import current_record, token_jobs
from everyrank.tasks.lm import documents
from everyrank.tasks.lm.task import LmTask

WORDS = [
    "the",
    " the",
    " rank",
    "s",
    " naïve",
    " 世界",
    "🎹",
    "\n",
    "\n\n",
    "  ",
    " 1234",
    ".",
    "'ll",
]
LM = {"task": "lm", "dataset": "notes", "model": lm_model(max_seq_len=32), "steps": 6}
LM |= {"global_batch": 4, "micro_batch": 2, "checkpoint_every": 3, "max_test_samples": 1}
LM |= {"parity_steps": 0, "check_repeatable": False}


def text_of(seed, words):
    draw = random.Random(seed)
    return "".join(w * draw.choice([1] * 300 + [400]) for w in draw.choices(WORDS, k=words))


def trained_tokenizer(kind):
    special = {
        "special_tokens": ["<s>", "</s>", "<unk>"],
        "vocab_size": 330,
        "show_progress": False,
    }
    backend, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**special)
    if kind == "byte level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "sentencepiece":  # As LLaMA 2's: a whole text is one word.
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**special)
    backend.train_from_iterator([text_of(seed, 30) for seed in range(40)], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece", "wordpiece"])
def test_windows_give_the_tokens_of_the_whole_text(monkeypatch, kind):
    monkeypatch.setattr(documents, "WINDOW", 512)
    monkeypatch.setattr(documents, "OVERLAP", 128)
    task = lm_task(lm_model(), packs=True)
    task.tokenizer = whole = trained_tokenizer(kind)
    for seed in range(8):
        text = text_of(seed, 2000)
        pieces = [ids for ids, _ in task.encoder.documents.stream([{"text": text}], cores=1)]
        assert len(pieces) > 3
        assert np.concatenate(pieces).tolist() == [*whole(text).input_ids, whole.eos_token_id]


def notes(folder, **experiments):
    folder.mkdir(exist_ok=True)
    lines = (json.dumps({"text": text_of(seed, 3 + seed)[:90]}) for seed in range(30))
    (folder / "notes.jsonl").write_text("\n".join(lines))
    dataset = {"kind": "text", "source": folder / "notes.jsonl", "shard_samples": 8}
    experiments = {name: LM | keys for name, keys in (experiments or {"e": {}}).items()}
    return sharded_study(folder, {"notes": dataset}, experiments)


def tokenize(study, *options):
    main(["tokenize", str(study.files[0]), "e", *options])
    (folder,) = (study.layout.data("notes") / "tokens").glob("*/train")
    return folder


def is_current(study):
    (job,) = token_jobs(study).values()
    return current_record(StudyState(study), job) is not None


def test_runs_share_the_tokens_and_end_as_if_they_had_tokenized_as_they_read(tmp_path):
    study = notes(tmp_path, e={}, other={"seed": 3})
    tokenize(study)
    with patch.object(documents.DocumentTokenizer, "stream", side_effect=AssertionError):
        stored = train_here(study)
        train_here(study, "other")
    with patch.object(LmTask, "_tokens_folder", return_value=None):
        as_read = train_here(study, force=True)
    assert stored["weights_sha256"] == as_read["weights_sha256"]
    assert stored["metrics"]["test_loss"] == as_read["metrics"]["test_loss"]
    assert checks_of(stored)["exactly_once"] == checks_of(as_read)["exactly_once"]


@pytest.mark.parametrize("shuffle_rows", [True, False])
def test_a_stored_order_keeps_the_hash_across_epochs_and_a_resume(
    tmp_path, monkeypatch, shuffle_rows
):
    keys = {"model": LM["model"] | {"shuffle_rows": shuffle_rows}, "global_batch": 32}
    study = notes(tmp_path, e=keys, stored=keys)
    built = train_here(study)
    monkeypatch.setattr(reader, "SMALL_EPOCH", 0)
    with killed_after(3):
        train_here(study, "stored")
    stored = train_here(study, "stored")
    assert len(list(study.layout.data("notes").rglob("*.order"))) > 1
    assert stored["weights_sha256"] == built["weights_sha256"]
    assert checks_of(stored)["exactly_once"] == checks_of(built)["exactly_once"]


def test_a_killed_job_resumes_and_cores_and_parts_change_no_byte(tmp_path):
    expected = files_in(tokenize(notes(tmp_path / "whole")))
    study, write, written = notes(tmp_path / "killed"), TokenWriter._write, []

    def die_at_the_third(writer, part, *given):
        written.append(part.tokens)
        if len(written) == 3:
            raise Killed
        write(writer, part, *given)

    with patch.object(TokenWriter, "_write", die_at_the_third):
        with pytest.raises(Killed):
            tokenize(study)
        assert not is_current(study)
        assert files_in(tokenize(study, "--cores", "2")) == expected
    assert [written.count(path) for path in written[:3]] == [1, 1, 2]
    study = notes(tmp_path / "parts")
    assert len(list(tokenize(study, "--part", "2-of-2").glob("*.tokens"))) == 2
    assert files_in(tokenize(study)) == expected


@pytest.mark.parametrize("name", ["shard_000001.tokens", "shard_000001.index"])
def test_damage_stops_a_run_and_the_audit_mends_it(tmp_path, capsys, name):
    study = notes(tmp_path, e={"steps": None, "epochs": 1})
    folder = tokenize(study)
    expected = files_in(folder)
    assert is_current(study)
    flip_byte(folder / name, 9)
    assert not is_current(study)
    with pytest.raises(EveryrankError, match=f"{name}: has changed bytes"):
        train_here(study)
    assert files_in(tokenize(study)) == expected
    assert f"{name}: is cut short or changed" in "".join(capsys.readouterr())
    assert is_current(study)


def test_the_audit_refuses_tokens_of_other_samples(tmp_path, capsys):
    study, stream = notes(tmp_path), documents.DocumentTokenizer.stream

    def with_other_keys(*given):
        return ((ids, key + 1) for ids, key in stream(*given))

    with (
        patch.object(documents.DocumentTokenizer, "stream", with_other_keys),
        pytest.raises(SystemExit),
    ):
        tokenize(study)
    assert "lists other samples than its shard has" in capsys.readouterr().err
    assert not is_current(study)
