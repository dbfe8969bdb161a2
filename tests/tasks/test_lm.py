"""`lm` on single batches: its loss against transformers', what is scored, and what is refused."""

import numpy as np
import pytest
import torch
from lm_lab import DOCUMENTS, lm_model, lm_task, packed_batch, whole
from torch.nn.functional import scaled_dot_product_attention

from everyrank.data.sources.text.python_docs import documents
from everyrank.tasks.base import SampleSpan
from everyrank.tasks.language import attention, varlen
from everyrank.tasks.language.packing import NO_TARGET, packed_rows
from everyrank.tasks.lm.review import review_special_strings
from everyrank.utils.errors import DataError, StudyError, TrainingError
from everyrank.utils.findings import collecting

END = "<|endoftext|>"
CHAT = [
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "<think>hm</think>yes"},
    {"role": "user", "content": "no"},
    {"role": "assistant", "content": "no"},
    {"role": "user", "content": "Thanks"},
]
TURNS = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ CONTENT }}AFTER{% endfor %}"
    "{{ '[a]' if add_generation_prompt }}"
)


def assert_same_loss_and_gradients(model, ours, theirs):
    torch.testing.assert_close(ours, theirs)
    weights = list(model.parameters())
    gradients = (torch.autograd.grad(loss, weights) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "bloom", "mamba"])
def test_packed_documents_have_transformers_loss_and_gradients_for_each_alone(kind):
    task = lm_task(lm_model(kind), packs=True)
    model, batch, theirs = task.build_model().eval(), packed_batch(task), 0
    assert attention.keeps_samples_apart(model) == (kind not in ("bloom", "mamba"))
    for sample in (*DOCUMENTS, *DOCUMENTS[1:]):
        tokens = torch.tensor([task.tokenizer(sample["text"] + END)["input_ids"]])
        theirs += model(input_ids=tokens, labels=tokens).loss * (tokens.numel() - 1)
    assert task.count(batch, 2) == 14 + 2 * (3 + 23)
    assert_same_loss_and_gradients(model, task.loss(model, batch), theirs)


def test_a_model_that_lets_packed_documents_see_each_other_is_found_out(monkeypatch):
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    task = lm_task(lm_model(), packs=True)
    model, batch = task.build_model(), packed_batch(task)
    apart = attention.unpacked_logits(model, batch)
    assert (attention.packed_logits(model, batch) - apart).abs().max() > 0.1
    torch.testing.assert_close(task.logits(model, batch), apart)


def test_prompts_have_transformers_loss_and_gradients_on_the_answers_alone():
    task = lm_task(lm_model("gpt2", system_prompt="Add"))
    model, theirs = task.build_model().eval(), 0
    samples = [{"question": "1+1", "answer": "2"}, {"question": "100+20", "answer": "120"}]
    for sample in samples:
        prompt = task.tokenizer(f"Add\n\n{sample['question']}\n")["input_ids"]
        answer = task.tokenizer(sample["answer"] + END)["input_ids"]
        assert task.encoder.prompt(sample) == prompt
        labels = torch.tensor([[-100] * len(prompt) + answer])
        theirs += model(torch.tensor([prompt + answer]), labels=labels).loss * len(answer)
    batch = task.prepare([[SampleSpan(sample, 0, 1)] for sample in samples], training=True)
    assert task.count(batch, 2) == 6
    assert_same_loss_and_gradients(model, task.loss(model, batch), theirs)


def with_template(content="m.content", after=f"{END};"):
    task = lm_task(lm_model())
    task.tokenizer.chat_template = content and TURNS.replace("CONTENT", content).replace(
        "AFTER", after
    )
    return task


@pytest.mark.parametrize(
    ("content", "after", "scored"),
    [
        ("m.content", f"{END};", f"<think>hm</think>yes{END}no{END}"),
        ("m.content.split('</think>')[-1]", END, f"yes{END}no{END}"),
        ("m.content", ";", f"<think>hm</think>yesno;{END}"),
        (None, "", f"<think>hm</think>yes{END}no{END}"),
    ],
)
def test_each_answer_of_a_chat_is_scored_with_its_end_and_nothing_else(content, after, scored):
    task = with_template(content, after)
    targets = task.prepare([[SampleSpan({"messages": CHAT}, 0, 1)]], True)["targets"]
    assert task.tokenizer.decode(targets[targets != NO_TARGET]) == scored


@pytest.mark.parametrize(
    ("content", "cause"),
    [("m.content | upper", "cannot be told"), ("raise_exception('no')", "template refuses")],
)
def test_a_chat_whose_answers_cannot_be_found_is_refused(content, cause):
    with pytest.raises(DataError, match=f"the sample 'Say yes.*{cause}"):
        with_template(content).encoder.encode({"messages": CHAT})


def test_long_and_unanswered_chats_are_never_dropped_in_silence(capfd):
    splits = {"train": [{"messages": CHAT[2:]}, {"messages": CHAT}, {"messages": CHAT[:1]}]}
    with pytest.raises(DataError, match=r"1 of 3 train samples.* up to 37 tokens.*truncate: true"):
        lm_task(lm_model(max_seq_len=16)).review_data(splits)
    task = lm_task(lm_model(max_seq_len=16, truncate=True))
    task.review_data(splits)
    said = capfd.readouterr().out
    assert "are cut off after 16" in said
    assert "1 train samples have no assistant's answer" in said
    assert task.prepare([[SampleSpan({"messages": CHAT}, 0, 1)]], True)["inputs"].shape == (1, 16)
    with pytest.raises(DataError, match="all train samples have no"):
        task.review_data({"train": [{"messages": CHAT[:1]}]})


@pytest.mark.parametrize("packs", [True, False])
def test_predictions_are_the_greedy_completions_of_transformers(packs):
    task = lm_task(lm_model("gpt2", max_new_tokens=6), packs)
    model = task.build_model().eval()
    samples = DOCUMENTS if packs else [{"messages": CHAT[:1]}, {"messages": CHAT[2:4]}]
    prompts = [sample["text"] for sample in samples] if packs else ["Say yes\n", "no\n"]
    found = task.predict(model, task.prepare([[SampleSpan(s, 0, 1)] for s in samples], False))
    for prompt, row in zip(prompts, found, strict=True):
        tokens = torch.tensor([task.tokenizer(prompt)["input_ids"]])
        theirs = model.generate(tokens, do_sample=False, max_new_tokens=6)[0, tokens.shape[1] :]
        assert row["prediction"] == task.tokenizer.decode(theirs, skip_special_tokens=True)
        assert row["cut_off"] == (theirs[-1] != task.tokenizer.eos_token_id)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({}, "lm needs a model"),
        ({"config": {"model_type": "lama"}}, "did you mean 'llama'"),
        ({"config": {"model_type": "llama", "hiden_size": 8}}, "did you mean 'hidden_size'"),
        ({"config": lm_model()["config"] | {"vocab_size": 9}}, "the model only 9"),
        (lm_model(lora=True), "LoRA would leave random weights"),
        (lm_model("gpt2", max_seq_len=65), "the model takes 64 tokens"),
    ],
)
def test_a_model_that_cannot_work_is_refused(model, cause):
    task = lm_task(model)
    with pytest.raises(StudyError, match=cause):
        task.settings.check()
        task.build_model()
        whole(task, DOCUMENTS[0])


def test_a_name_gives_its_weights_or_only_its_shape(tiny):
    trained, fresh, on_bytes = (
        lm_task({"name": str(tiny)} | keys).build_model().lm_head.weight
        for keys in ({}, {"pretrained": False}, {"pretrained": False, "tokenizer": "bytes"})
    )
    assert trained.shape == fresh.shape != on_bytes.shape == (257, 32)
    assert not torch.equal(trained, fresh)


def test_the_load_balancing_loss_is_transformers_and_leaves_padding_out():
    task = lm_task(lm_model("mixtral"), packs=True)
    model, batch = task.build_model().eval(), packed_batch(task)
    rows = [task.encoder.encode(sample).tokens.tolist() for sample in DOCUMENTS]
    task.tokenizer.pad_token = END
    padded = task.tokenizer.pad({"input_ids": rows + rows[1:]}, return_tensors="pt")
    theirs = model(**padded, labels=padded["input_ids"].where(padded["attention_mask"] > 0, -100))
    ours, count = task.loss(model, batch), batch["count"]
    assert_same_loss_and_gradients(model, ours.total, theirs.loss * count)
    torch.testing.assert_close(ours.metrics["router_loss"], theirs.aux_loss * count)
    held_out = task.evaluate(model, batch | {"samples": []})["loss"]
    torch.testing.assert_close(held_out, (theirs.loss - 2 * theirs.aux_loss) * count)
    assert len(task.predict(model, batch | {"samples": DOCUMENTS})) == 3


def test_shuffled_rows_are_the_same_rows_in_an_order_for_each_seed_and_epoch():
    order, lengths = np.arange(3), np.array([50, 7, 90])

    def rows(order, seed):
        found = packed_rows(order, lengths[order], 8, seed)
        return [found[row] for row in range(len(found))]

    assert sorted(rows(order, 1)) == sorted(rows(order, None))
    assert rows(order, None) != rows(order, 1) == rows(order, 1) != rows(order, 2)


def test_no_paragraph_of_the_python_docs_comes_twice():
    paragraphs = [part for _, text in documents() for part in text.split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def plain_varlen(query, key, value, bounds, _, longest, __, scale, window_size, enable_gqa=False):
    """What torch documents for its kernel, which needs CUDA."""
    places = torch.arange(len(query))
    piece, back = torch.searchsorted(bounds, places, right=True), places[:, None] - places
    assert (longest, bounds.dtype) == (bounds.diff().max(), torch.int32)
    visible = piece[:, None] == piece
    for reach, distance in zip(window_size, (back, -back), strict=True):
        visible &= (distance <= reach) | (reach < 0)
    inputs = (tensor.transpose(0, 1).float() for tensor in (query, key, value))
    output = scaled_dot_product_attention(*inputs, visible, scale=scale, enable_gqa=enable_gqa)
    return output.transpose(0, 1).contiguous()


def without_gqa(query, key, value, bounds, _, longest, __, scale, window_size):
    return plain_varlen(query, key, value, bounds, _, longest, __, scale, window_size)


@pytest.fixture
def use_varlen(monkeypatch):
    def use(kernel, kind):
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
        varlen._compare_with_sdpa.cache_clear()
        task = lm_task(lm_model(kind, attention="varlen"), True, device="cuda", precision="bf16")
        return task, task.build_model(), packed_batch(task)

    return use


@pytest.mark.parametrize("kernel", [plain_varlen, without_gqa])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_varlen_is_given_the_pieces_heads_and_window(use_varlen, kind, kernel):
    task, model, batch = use_varlen(kernel, kind)
    ours, plain = task.logits(model, batch), attention.unpacked_logits(model, batch)
    assert 0 < (ours - plain).norm() / plain.norm() < 0.02


def test_varlen_refuses_dropout_and_a_kernel_that_is_wrong(use_varlen):
    task, model, batch = use_varlen(plain_varlen, "gpt2")
    with pytest.raises(StudyError, match="varlen has no dropout"):
        task.loss(model, batch)

    def sees_ahead(*given, **options):
        return plain_varlen(*given, **options | {"window_size": (-1, -1)})

    task, model, batch = use_varlen(sees_ahead, "llama")
    with pytest.raises(TrainingError, match="differs from torch's plain attention"):
        task.loss(model, batch)


@pytest.mark.parametrize(
    ("text", "choice", "count"),
    [("was {0} now", "auto", 0), ("{0} was {0} now", "auto", 2), ("was {0} now", "tokens", 1)],
)
def test_a_special_string_in_a_document_is_text(text, choice, count):
    task = lm_task(lm_model(special_strings=choice), True)
    end = task.tokenizer.eos_token
    for sample in ({"text": text.format(end)}, {"text": text.format(end), "loss_from": 1}):
        tokens = task.encoder.encode(sample).tokens[:-1].tolist()
        assert tokens.count(task.tokenizer.eos_token_id) == count
        assert task.tokenizer.decode(tokens).endswith(sample["text"])


def test_documents_with_special_strings_are_counted_until_the_study_chooses():
    task = lm_task(lm_model(), True)
    with collecting() as found:
        review_special_strings(
            task.encoder.documents, [{"text": f"a {task.tokenizer.eos_token} b"}]
        )
    assert [finding["code"] for finding in found] == ["special_strings"]


def test_an_added_token_without_an_embedding_is_refused_only_where_it_occurs():
    task = lm_task(lm_model(), True)
    model = task.base_model()
    task.base_model = lambda: model
    task.tokenizer.add_tokens(["[NEW]"])
    task.build_model()
    assert task.prepare([[SampleSpan({"text": "old"}, 0, 3)]], True)["count"] == 3
    with pytest.raises(StudyError, match=r"\[NEW\].*resize_token_embeddings"):
        task.prepare([[SampleSpan({"text": "a[NEW]"}, 0, 2)]], True)
