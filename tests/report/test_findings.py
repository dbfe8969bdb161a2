"""The one type of finding."""

import json

import pytest

from everyrank.utils import findings
from everyrank.utils.errors import DataError, TrainingError
from everyrank.utils.findings import Code, collecting, findings_of, keep, needs_attention
from everyrank.utils.findings.training import MEAN_LOSS, OTHER


def test_a_finding_is_printed_and_kept_once(capsys):
    with collecting("homes") as found:
        OTHER.report("odd.")
        OTHER.report("odd.")
    assert capsys.readouterr().out == "warning: homes: odd. [other]\n"
    stored = json.loads(json.dumps({"findings": found}))
    assert findings_of(stored) == findings_of({"warnings": ["odd."]}) == found
    assert needs_attention(found[0])


def test_allow_overrules_a_guess_and_nothing_else():
    with pytest.raises(TrainingError, match=r"allow: \[mean_loss\]"), collecting():
        MEAN_LOSS.report("a mean.")
    with collecting(allow=["mean_loss", "sure"]) as outer:
        with collecting(shown=False) as inner:
            MEAN_LOSS.report("a mean.")
        assert not outer
        keep(inner)
        with pytest.raises(DataError, match=r"^wrong\.$"):
            Code("sure", "error", "").report("wrong.")
    assert [(found["code"], found["allowed"]) for found in outer] == [("mean_loss", True)]
    assert not needs_attention(outer[0])


def test_allow_takes_only_the_codes_of_guesses():
    assert findings.check_allowed("mean_loss") == "mean_loss"
    with pytest.raises(ValueError, match="did you mean 'mean_loss'"):
        findings.check_allowed("mean_los")
    with pytest.raises(ValueError, match="is no guess"):
        findings.check_allowed("other")


def test_no_two_findings_share_a_code():
    assert len(findings.CODES) == sum(map(len, findings.SUBJECTS.values()))
