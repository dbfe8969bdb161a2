"""The piano task: packing, attention, warm starts, and the music that comes out."""

import io
import itertools
import json
import math
from collections import Counter
from contextlib import redirect_stdout
from unittest.mock import patch

import mido
import numpy as np
import pytest
import torch
from helpers import result_of, sharded_study, train_here, write_songs, write_study
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from everyrank import ShardDataset, load_study
from everyrank.cli import main
from everyrank.data.sources.midi.reader import read_notes
from everyrank.tasks.base import SampleSpan
from everyrank.tasks.language.packing import NO_TARGET
from everyrank.tasks.piano.attention import IN_BLOCKS, attend_in_blocks
from everyrank.tasks.piano.baselines import ngram_loss
from everyrank.tasks.piano.settings import Piano
from everyrank.tasks.piano.task import PianoTask
from everyrank.train.batches import BatchSampler, read_rows
from everyrank.train.checkpoint.files import load as load_checkpoint
from everyrank.train.init_from import warm_start
from everyrank.utils.errors import StudyError

MODEL = {"width": 32, "layers": 2, "heads": 2, "feed_forward": 48, "max_seq_len": 64}
PIANO = {"task": "piano", "dataset": "songs", "global_batch": 4, "micro_batch": 2, "model": MODEL}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("piano")
    split = {"train": 0.6, "validation": 0.2}
    datasets = {"songs": {"kind": "midi", "source": write_songs(folder / "songs"), "split": split}}
    datasets["untested"] = datasets["songs"] | {"split": {"train": 1}}
    experiments = {
        "first": PIANO | {"steps": 300, "evaluate_every": 10, "optimizer": {"lr": 2e-2}},
        "warm": PIANO | {"steps": 1, "init_from": "first", "dataset": "untested"},
    }
    study = sharded_study(folder, datasets, experiments)
    with redirect_stdout(io.StringIO()) as output:
        for name in experiments:
            train_here(study, name)
    (folder / "output").write_text(output.getvalue())
    return study


def task_with(lab, **model):
    info = json.loads((lab.layout.data("songs") / "dataset.json").read_text())["info"]
    return PianoTask(Piano.model_validate(PIANO | {"model": MODEL | model}), info)


@pytest.fixture
def pieces(lab):
    return ShardDataset(lab.layout.data("songs") / "train")


@pytest.mark.parametrize("attention", ["auto", "sdpa", "eager"])
def test_a_piece_has_the_same_logits_alone_and_packed(lab, pieces, attention):
    task = task_with(lab, attention=attention, max_seq_len=256)
    model = task.build_model()
    assert model.config._attn_implementation == attention.replace("auto", IN_BLOCKS)
    row = [SampleSpan(pieces[3], 9, 10), SampleSpan(pieces[1], 0, 15), SampleSpan(pieces[4], 0, 30)]
    packed, at = task.logits(model, task.prepare([row, row[::-1]], True))[0], 0
    for sample, start, stop in row:
        alone = model(torch.tensor(sample["tokens"][None, start:stop]).long()).logits[0]
        torch.testing.assert_close(packed[at : at + stop - start], alone, rtol=0, atol=1e-5)
        at += stop - start


@pytest.mark.parametrize("seed", range(4))
def test_attention_in_blocks_matches_torchs_with_a_mask(seed):
    torch.manual_seed(seed)
    places = torch.arange(200)
    starts = ((torch.rand(3, 200) < 0.01 * seed) * places).cummax(dim=1).values
    visible = (places <= places[:, None]) & (places >= starts[:, :, None])
    inputs = [torch.randn(3, 2, 200, 8, dtype=torch.float64, requires_grad=True) for _ in "qkv"]
    ours, _ = attend_in_blocks(None, *inputs, None, scaling=0.3, position_ids=places - starts)
    theirs = scaled_dot_product_attention(*inputs, visible[:, None], scale=0.3).transpose(1, 2)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(o, inputs, upstream) for o in (ours, theirs)))


def test_an_epoch_predicts_each_token_once_and_never_across_pieces(lab, pieces):
    task = task_with(lab)
    sampler = BatchSampler(task, pieces)
    rows = sampler.step(1).rows
    batch = task.prepare(read_rows(pieces, rows, range(len(rows))), True)
    scored = batch["targets"] != NO_TARGET
    pairs = Counter(
        zip(batch["inputs"][scored].tolist(), batch["targets"][scored].tolist(), strict=True)
    )
    tokens = [piece["tokens"].tolist() for piece in pieces]
    assert pairs == Counter(pair for piece in tokens for pair in itertools.pairwise(piece))
    assert len(rows) == math.ceil(sum(map(len, tokens)) / 64)
    announced = f"an epoch has {len(rows)} rows in {math.ceil(len(rows) / 4)} steps"
    assert announced in (lab.files[0].parent / "output").read_text()


def test_rows_are_shuffled_anew_each_epoch_unless_that_is_turned_off(lab, pieces):
    def places(epoch, **model):
        sampler = BatchSampler(task_with(lab, max_seq_len=8, **model), pieces)
        rows = sampler.step(epoch * sampler.plan.steps_per_epoch).rows
        in_order = BatchSampler(task_with(lab, max_seq_len=8, shuffle_rows=False), pieces)
        packed = in_order.step(epoch * sampler.plan.steps_per_epoch).rows
        listed = [packed[row] for row in range(len(packed))]
        return [listed.index(rows[row]) for row in range(len(rows))]

    assert places(1) != places(2) != sorted(places(2)) == places(2, shuffle_rows=False)


def test_a_checkpoint_from_before_shuffled_rows_says_how_to_go_on(lab, tmp_path):
    songs, piano = {"songs": lab.document["datasets"]["songs"]}, PIANO | {"checkpoint_every": 1}
    in_order = piano | {"steps": 2, "model": MODEL | {"shuffle_rows": False}}
    study = sharded_study(tmp_path, songs, {"old": in_order})
    expected = train_here(study, "old")["weights_sha256"]
    folder = min((study.run("old").folder / "checkpoints").glob("step-*"))
    checkpoint = load_checkpoint(folder)
    del checkpoint.record["settings"]["model"]["shuffle_rows"], checkpoint.record["results_version"]
    with patch("everyrank.train.checkpoint.files.load", return_value=checkpoint):
        again = {"e": in_order | {"resume_from": folder}, "new": piano | {"resume_from": folder}}
        study = load_study(write_study(tmp_path, songs, again))
        with pytest.raises(StudyError, match=r"To carry on, set model\.shuffle_rows: false"):
            train_here(study, "new")
        assert train_here(study)["weights_sha256"] == expected


def test_transposition_moves_only_pitches_and_stays_on_the_keyboard(lab):
    task = task_with(lab, transpose=5)
    names = ["Pitch_23", "Velocity_127", "Pitch_105", "Velocity_3"]
    tokens = np.array([task.info["vocabulary"].index(name) for name in names])
    row = [[SampleSpan({"tokens": tokens}, 0, 4)]]
    torch.manual_seed(0)
    moves = {tuple(task.prepare(row, True)["inputs"][0, :4].numpy() - tokens) for _ in range(100)}
    assert moves == {(shift, 0, shift, 0) for shift in range(-2, 4)}
    assert task.prepare(row, False)["inputs"][0, :4].tolist() == tokens.tolist()


@pytest.mark.parametrize(("preset", "millions"), [("small", 3.5), ("large", 150)])
def test_presets_have_their_sizes(lab, preset, millions):
    settings = Piano.model_validate(PIANO | {"model": {"preset": preset}})
    with torch.device("meta"):
        model = PianoTask(settings, task_with(lab).info).build_model()
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(millions * 1e6, rel=0.03)


def test_the_run_opens_in_transformers_and_the_best_weights_are_kept(lab):
    result, folder = result_of(lab, "first"), lab.run("first").folder
    losses = {entry["step"]: entry["validation_loss"] for entry in result["evaluations"]}
    assert list(losses) == list(range(10, 301, 10))
    assert result["metrics"]["best_step"] == min(losses, key=losses.get) < 300
    task, split = task_with(lab), ShardDataset(lab.layout.data("songs") / "validation")
    rows = task.rows(np.arange(len(split)), split.index["length"].astype(int), False)
    batch = task.prepare(read_rows(split, rows, range(len(rows))), False)
    for path, expected in ((folder, losses[300]), (folder / "best", min(losses.values()))):
        loss = task.loss(AutoModelForCausalLM.from_pretrained(path), batch) / task.count(batch, 0)
        assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_the_rate_warms_up_and_decays(lab):
    steps = json.loads((lab.run("first").folder / "steps.json").read_text())["steps"]
    rates = [steps[number - 1]["lr"] for number in (1, 20, 160, 300)]
    assert rates == pytest.approx([1e-3, 2e-2, 1.1e-2, 2e-3])


def test_a_run_starts_from_another_and_needs_no_test_split(lab):
    result = result_of(lab, "warm")
    first, warm = (
        load_file(lab.run(name).folder / "model.safetensors") for name in ("first", "warm")
    )
    torch.testing.assert_close(warm, first, rtol=0, atol=1e-3)
    assert len(result["init_from"]["loaded"]) == len(first)
    assert result["metrics"]["parameters"] == sum(tensor.numel() for tensor in first.values())
    assert not any(key.startswith("test_") for key in result["metrics"])


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.", "module._orig_mod.model."])
def test_wrapper_prefixes_are_stripped(lab, tmp_path, prefix):
    weights = load_file(lab.run("first").folder / "model.safetensors")
    save_file({prefix + name: tensor for name, tensor in weights.items()}, tmp_path / "w")
    model = task_with(lab).build_model()
    assert warm_start(model, tmp_path / "w", False)["loaded"] == sorted(weights)
    torch.testing.assert_close(dict(model.state_dict()), weights)


def test_a_partial_load_has_to_be_asked_for_and_an_empty_one_is_an_error(lab, tmp_path):
    model = task_with(lab).build_model()
    weights = dict(model.state_dict()) | {"extra": torch.ones(1), "lm_head.weight": torch.ones(2)}
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "w")
    with pytest.raises(StudyError, match="init_partial: true"):
        warm_start(model, tmp_path / "w", False)
    report = warm_start(model, tmp_path / "w", True)
    assert [report[key] for key in ("missing", "unexpected", "of_another_shape")] == [
        ["model.norm.weight"],
        ["extra"],
        ["lm_head.weight"],
    ]
    save_file({"extra": torch.ones(1)}, tmp_path / "w")
    with pytest.raises(StudyError, match=r"nothing in .* fits"):
        warm_start(model, tmp_path / "w", True)


def generated(lab, out, *arguments):
    assert (
        main(["generate", str(lab.run("first").folder), "--out", str(out), *map(str, arguments)])
        == 0
    )
    return sorted(out.glob("*.mid"))


def test_generated_music_is_seeded_and_opens_in_mido(lab, tmp_path):
    cases = {"a": 1, "b": 1, "c": 2}
    a, b, c = (
        generated(lab, tmp_path / n, "--seed", s, "--temperature", 1.5) for n, s in cases.items()
    )
    assert [p.read_bytes() for p in a] == [p.read_bytes() for p in b] != [p.read_bytes() for p in c]
    for name, notes in json.loads((tmp_path / "a/notes.json").read_text()).items():
        struck = [
            m.note
            for m in mido.MidiFile(tmp_path / "a" / name)
            if m.type == "note_on" and m.velocity
        ]
        assert sorted(struck) == sorted(note[2] for note in notes) != []


def test_a_prompt_longer_than_the_context_is_continued(lab, tmp_path):
    prompt = lab.files[0].parent / "songs/11.mid"
    (path,) = generated(lab, tmp_path, "--prompt", prompt, "--samples", 1, "--top-p", 0.5)
    given, made = ([(round(n.start, 2), n.pitch) for n in read_notes(p)] for p in (prompt, path))
    assert set(given) <= set(made)
    assert len(made) > len(given)


@pytest.mark.parametrize("order", [2, 3])
def test_ngram_losses_equal_a_count_by_hand(lab, pieces, order):
    def grams(split):
        for piece in split:
            tokens = [0] * (order - 1) + piece["tokens"].tolist()
            yield from (tuple(tokens[at : at + order]) for at in range(1, len(piece["tokens"])))

    seen, size = list(grams(pieces)), len(task_with(lab).info["vocabulary"])

    def probability(gram):
        if not gram:
            return 1 / size
        after = Counter(g[-1] for g in seen if g[order - len(gram) : -1] == gram[:-1])
        if not after:
            return probability(gram[1:])
        kept = max(after[gram[-1]] - 0.75, 0)
        return (kept + 0.75 * len(after) * probability(gram[1:])) / after.total()

    losses = [
        -math.log(probability(g)) for g in grams(ShardDataset(lab.layout.data("songs") / "test"))
    ]
    assert ngram_loss(lab.layout.data("songs"), order) == pytest.approx(np.mean(losses))
