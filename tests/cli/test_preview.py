"""`everyrank preview`."""

import json

from grpo_lab import experiment
from helpers import sharded_study, train_here, write_study
from lm_lab import lm_model

from everyrank.cli.parser import main
from everyrank.report.previews import panels_of_run
from everyrank.report.study_results import StudyResults

END = "<|endoftext|>"


def printed(folder, capfd, dataset, settings, rows=()):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = {"source": folder / "a.jsonl", "split": {"test": 0}} | dataset
    study = write_study(folder, {"d": dataset}, {"e": settings | {"dataset": "d"}})
    assert main(["preview", str(study), "e"]) == 0
    return capfd.readouterr().out


def test_the_answers_of_chats_are_marked_and_padding_is_not_shown(tmp_path, capfd):
    rows = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": "No."}]}
        for asked in ("Why \x1b[2J?", "So?")
    ]
    output = printed(tmp_path, capfd, {"kind": "text"}, {"task": "lm", "model": lm_model()}, rows)
    assert f"from sample 1\nWhy \\x1b[2J?\n[[No.{END}]]\n" in output
    assert f"from sample 2\nSo?\n[[No.{END}]]\n" in output


def test_the_report_shows_the_same_rows(tmp_path):
    (tmp_path / "a.txt").write_text("a<b>")
    run = {"task": "lm", "dataset": "d", "model": lm_model(), "parity_steps": 0}
    study = sharded_study(
        tmp_path, {"d": {"kind": "text", "source": tmp_path / "a.txt"}}, {"e": run}
    )
    train_here(study)
    (panel,) = panels_of_run(StudyResults.gather(study), study.run("e"))
    assert panel.rows == [{"samples": "1", "tokens": f"a[[<b>{END}]]"}]


def test_each_packed_document_has_one_token_without_a_loss(tmp_path, capfd):
    rows = [{"text": "abc"}, {"text": "abc"}]
    output = printed(tmp_path, capfd, {"kind": "text"}, {"task": "lm", "model": lm_model()}, rows)
    assert f"\na[[bc{END}]]a[[bc{END}]]\n" in output


def test_grpo_shows_its_prompt_and_what_the_rewards_get(tmp_path, capfd, tiny):
    rows = [{"question": "1+1", "answer": 2, "hint": [3]}]
    output = printed(tmp_path, capfd, {"kind": "prompts", "keep": "hint"}, experiment(tiny), rows)
    assert "answer: 2\nhint: [3]\nprompt: 1+1= \n" in output


def test_any_other_task_shows_one_row_of_each_tensor(tmp_path, capfd):
    output = printed(tmp_path, capfd, {"kind": "table", "source": "demo-table"}, {"task": "mlp"})
    assert output.count("--- row") == output.count("features: float32 [") == 4
