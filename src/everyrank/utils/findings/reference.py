"""The manual's page on findings, written from their codes."""

from everyrank.utils.findings import SUBJECTS

_OPENING = """\
# Findings

A job reports what it finds about its data or its run as a finding, with a code, a level and a
message. The `findings` table lists them all, and they decide the report's verdict: a **note**
leaves it green, a **warning** turns it amber, and an **error** stops the job.

Some findings are guesses, because sound work can look the same. To overrule one, name its code in
the dataset or the experiment that it is about. The report then says so.

```yaml
experiments:
  odd: {task: odd.py:Odd, dataset: claims, allow: [mean_loss]}
```

`everyrank schema --findings` writes this page from the code.
"""


def markdown() -> str:
    lines = [_OPENING]
    for module, codes in SUBJECTS.items():
        lines += [f"## {str(module.__doc__).rstrip('.')}", ""]
        lines += ["| Code | Level | A guess | Meaning |", "| --- | --- | --- | --- |"]
        for code in codes:
            guess = "yes" if code.is_guess else "no"
            lines.append(f"| `{code.name}` | {code.level} | {guess} | {code.meaning} |")
        lines.append("")
    return "\n".join(lines)
