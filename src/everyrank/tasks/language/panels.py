"""Held-out questions, with the trained model's answers."""

from everyrank.tasks.finished import FinishedRun
from everyrank.utils.panels import Panel


def panels(run: FinishedRun) -> list[Panel]:
    examples = run.evaluation.get("test_examples", [])
    rows = [
        example | {"correct": "yes" if example["correct"] else "no"}
        if "correct" in example
        else example
        for example in examples
    ]
    return [Panel("Held-out completions after training", rows=rows)] if rows else []
