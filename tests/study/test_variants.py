"""`variants` in a study file, and the limits on a study's size."""

import time

import pytest

from everyrank import load_study
from everyrank.study.state import StudyState
from everyrank.utils.errors import StudyError

STUDY = """\
datasets:
  rows: {kind: table, source: demo-table}
experiments:
  e:
    task: mlp
    dataset: rows
    optimizer: {weight_decay: 0.5}
"""


def load(tmp_path, *lines, **overrides):
    path = tmp_path / "study.yaml"
    path.write_text(STUDY + "".join(f"    {line}\n" for line in lines))
    return load_study(path, overrides=overrides)


def recipes(study):
    state = StudyState(study)
    return {run.name: state.config(run).digest for run in study.runs}


def test_variants_cross_with_the_sweep_and_may_have_their_own(tmp_path):
    study = load(
        tmp_path,
        "sweep: {seed: [1, 2], optimizer.lr: [0.1]}",
        "variants:",
        "  base:",
        "  wide: {model: {hidden: 64}}",
        "  sgd: {optimizer.name: sgd, sweep: {optimizer.lr: [3]}}",
    )
    found = [
        (r.variant, r.settings.model.hidden, r.settings.optimizer.name, r.settings.optimizer.lr)
        for r in study.runs
    ]
    expected = [("base", 32, "adam", 0.1), ("wide", 64, "adam", 0.1), ("sgd", 32, "sgd", 3)]
    assert found[::2] == found[1::2] == expected
    assert {run.settings.optimizer.weight_decay for run in study.runs} == {0.5}
    assert study.runs[-1].name == "variant-sgd__optimizer.lr-3__seed-2"


@pytest.mark.parametrize("sweep", ["sweep: {seed: [1, 2]}", "sweep: {}"])
def test_adding_variants_renames_and_changes_no_run(tmp_path, sweep):
    none = recipes(load(tmp_path, sweep))
    two = recipes(load(tmp_path, sweep, "variants: {base: {}, a: {epochs: 1}}"))
    three = recipes(load(tmp_path, sweep, "variants: {b: {epochs: 2}, base: {}, a: {epochs: 1}}"))
    assert none.items() < two.items() < three.items()


def test_any_text_names_a_variant_and_makes_a_folder_of_its_own(tmp_path):
    study = load(tmp_path, 'variants: {"../a b": {epochs: 1}, "../a_b": {epochs: 2}, 007: {}}')
    assert [run.variant for run in study.runs] == ["../a b", "../a_b", "007"]
    assert len({run.folder for run in study.runs}) == 3
    assert {run.folder.parent.name for run in study.runs} == {"e"}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["variants: [a, b]"], "line 8: experiments.e.variants: give each a name"),
        (["variants: {a: 3}"], "variants.a: should hold changes"),
        (['variants: {"": {}}'], "needs a name"),
        (["variants: {a: {}, b: {}}"], "variants.b: changes nothing, like 'a'"),
        (["variants:", "  a: {}", "  b: {optimizer.rl: 1}"], "line 10: .*b.optimizer.rl: .*'lr'"),
        (["variants:", "  b: {optimizer: {weight_decay: -1}}"], "line 9: .*b.optimizer.weight_d"),
        (["variants: {a: {}, b: {offload: true}}"], "offload goes with .*in the variant 'b'"),
        (["variants: {a: {seed: 1}}", "sweep: {seed: [2]}"], "sets seed, which the sweep would"),
        (["variants: {a: {model: {hidden: 1}}}", "sweep: {model.hidden: [2]}"], "would overwrite"),
        (["variants: {a: {model.hidden: 1}}", "sweep: {model: [{hidden: 2}]}"], "would overwrite"),
        (["variants: {a: {sweep: {seed: 1}}}"], "a.sweep: give each key a list"),
        (["variants: {a: {sweep.seed: [1]}}"], "cannot set sweep.seed"),
        (["variants: {a: {variants: {b: {epochs: 1}}}}"], "cannot set variants"),
        (["sweep: {variants: [{a: {}}]}"], "cannot hold variants"),
    ],
)
def test_a_bad_variant_is_refused_at_its_line(tmp_path, lines, message):
    with pytest.raises(StudyError, match=message):
        load(tmp_path, *lines)


def aliases(block):
    levels = [f"  a{n}: &a{n} {block(f'*a{n - 1}')}" for n in range(1, 12)]
    return ["model:", "  a0: &a0 {x: 1}", *levels]


TEN = list(range(1, 11))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (aliases(lambda a: f"[{', '.join([a] * 9)}]"), "line 14: holds more than 100,000 values"),
        (aliases(lambda a: f"{{{', '.join(f'k{n}: {a}' for n in TEN)}}}"), "100,000 values"),
        (aliases(lambda a: f"{{<<: [{', '.join([a] * 9)}]}}"), "100,000 values"),
        ([f"a: &a {'x' * 10_000}", f"b: [{', '.join(['*a'] * 1000)}]"], "100,000 values"),
        (["model: &m {a: *m}"], "line 8: an alias refers to the block it is in"),
        (["model: &m [*m]"], "line 8: an alias refers to the block it is in"),
        (["model: " + "[" * 60 + "]" * 60], "line 8: is nested more than 50 levels"),
        (["model: " + "[" * 600 + "]" * 600], "is nested more than 50 levels"),
        (
            [f"sweep: {{{', '.join(f'k{n}: {TEN}' for n in range(6))}}}"],
            "line 8: experiments.e.sweep: makes 1,000,000 .* the limit is 10,000",
        ),
        (
            ["variants: {a: {}, b: {epochs: 1}}", f"sweep: {dict.fromkeys('wxyz', TEN)}"],
            "makes 20,000",
        ),
    ],
)
def test_a_study_past_the_limits_is_refused_at_once(tmp_path, lines, message):
    started = time.process_time()
    with pytest.raises(StudyError, match=message):
        load(tmp_path, *lines)
    assert time.process_time() - started < 2


def test_the_way_to_write_a_results_folder_that_looks_like_a_number_works(tmp_path):
    from snakemake.cli import parse_config

    for spelling in ("results=2025_01_02", 'results="2025_01_02"', "results=1.10", "results="):
        with pytest.raises(StudyError, match=r"--config results=\./2025_01_02"):
            load(tmp_path, **parse_config([spelling]))
    assert load(tmp_path, **parse_config(["results=./2025_01_02"])).layout.root.name == "2025_01_02"
