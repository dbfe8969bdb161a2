"""The tables that a study writes. Planning needs their names, and must not import pandas."""

TABLES = (
    "datasets",
    "rejected",
    "audit",
    "runs",
    "steps",
    "evaluations",
    "ledger",
    "ranks",
    "parameters",
    "checks",
    "findings",
    "summary",
    "comparison",
)
