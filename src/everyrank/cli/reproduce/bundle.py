"""`everyrank bundle`: one zip file from which `reproduce` works on another machine.

Files lie in it under `files/` and their absolute paths, so that all relative paths still hold.
`bundle.json` lists each with its checksum.
"""

import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from everyrank.cli.reproduce import second_run
from everyrank.cli.reproduce.command import reproduce
from everyrank.cli.reproduce.recorded import Recorded, read_side
from everyrank.data.mixtures import dataset_folders, stored_fingerprint, with_fingerprint
from everyrank.data.shards.manifest import DATASET, fold_folder
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.listing import source_files
from everyrank.data.tokens.files import TOKENS
from everyrank.study.digests import content_digest
from everyrank.study.run_folder import RESULT, TRAINED_ON, RunFolder, tag_of
from everyrank.utils.errors import DataError, bullets, describe
from everyrank.utils.import_graph import code_digests, modules_behind
from everyrank.utils.progress import echo
from everyrank.utils.storage import FORMAT_VERSIONS, Record, read_record, sha256_of
from everyrank.utils.user_code import is_user_code

_MANIFEST = "bundle.json"
_IMPORTABLE = (".py", ".pyc", ".pyd", ".so")


def _files_below(path: Path) -> list[Path]:
    return [file for file in source_files(path).values() if "__pycache__" not in file.parts]


def _code_and_inputs(run: Recorded) -> Iterator[Path]:
    settings = second_run.settings_of(run.record)
    kinds = [dataset["kind"] for dataset in second_run.dataset_settings(run.record)]
    references = list(filter(is_user_code, settings.code()))
    then = run.record.get("code", {}) | run.record.get("inputs", {})
    now = {name: found for name, found in code_digests(*references).items() if name in then}
    now |= {str(path): content_digest(path, sha256_of) for path in settings.inputs}
    if changed := [name for name in now if then.get(name, now[name]) != now[name]]:
        raise DataError(
            f"{run.path}: these have changed since it was trained:{bullets(changed)}\n"
            "Restore them, or train the run again."
        )
    modules = modules_behind([*references, *filter(is_user_code, kinds)])
    yield from (module.path for module in modules if module.is_user_code)
    yield from (file for path in settings.inputs for file in _files_below(path))
    yield from settings.starting_files()


def _earlier_runs(run: Recorded) -> Iterator[Path]:
    """Yield the weights of `init_from` and `uses`, with the files of their runs, and so on."""
    start = second_run.find_starting_weights(run, second_run.settings_of(run.record))
    for weights in filter(None, (start, *second_run.used_weights(run).values())):
        yield weights
        if earlier := RunFolder.holding(weights.parent):
            files = (*earlier.path.iterdir(), *weights.parent.iterdir())
            yield from filter(Path.is_file, files)
            side = read_side(earlier.path)
            yield from second_run.settings_of(side.record).starting_files()
            yield from _earlier_runs(side)


def _checkpoint_files(run: Recorded, steps: Sequence[int]) -> Iterator[Path]:
    kept = run.checkpoints()
    if lacking := [step for step in steps if step not in kept]:
        listed = ", ".join(map(str, sorted(kept))) or "none"
        raise DataError(f"{run.path}: has no checkpoint of step {lacking[0]}. It has: {listed}")
    yield from (file for step in steps for file in _files_below(kept[step]))
    log = f"history-{tag_of(run.record['resume_digest'])}.jsonl"
    yield from RunFolder(run.path).checkpoints.glob(log) if steps else ()


def _shard_files(data: Path, record: Record) -> Iterator[Path]:
    """Tokens are left out, since they are made again from the shards."""
    for folder in dataset_folders(data, record["settings"]["dataset"]).values():
        whole = ShardDataset(folder / "train").dataset_folder
        yield from (p for p in _files_below(whole) if TOKENS not in p.relative_to(whole).parts)


def _in_bundle(path: Path | str) -> str:
    return f"files{os.path.abspath(path)}"  # noqa: PTH100


def write_bundle(folder: Path, out: Path, steps: Sequence[int] | None, with_data: bool) -> None:
    """Without `steps`, it takes the last two checkpoints, which `--from-step` needs."""
    read_record(folder / "result.json", "result")
    run, out = read_side(folder.resolve()), out.absolute()
    steps = sorted(run.checkpoints())[-2:] if steps is None else steps
    with second_run.in_working_directory(run):
        files = [run.path / name for name in ("result.json", "steps.json", DATASET)]
        files = [*filter(Path.exists, files), *_checkpoint_files(run, steps)]
        files += [*_code_and_inputs(run), *_earlier_runs(run)]
        for path in second_run.used_weights(run).values():  # Their tasks build those models.
            if used := RunFolder.holding(path.parent):
                files += _code_and_inputs(read_side(used.path))
        shards = RunFolder(run.path).shards_of(run.record) if with_data else None
        if with_data and shards is None:
            raise DataError(f"{folder}: its shards are gone. Shard its dataset again.")
        files += _shard_files(shards, run.record) if shards else []
        weights = second_run.find_starting_weights(run, second_run.settings_of(run.record))
        if earlier := weights and RunFolder.holding(weights.parent):  # They decide what is scored.
            files += filter(Path.exists, (earlier.path / RESULT, earlier.path / TRAINED_ON))
        named = {_in_bundle(path): path.absolute() for path in files if path.name != ".lock"}
        roots = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        manifest = {
            "format": "everyrank-bundle",
            "version": FORMAT_VERSIONS["bundle"],
            "run": _in_bundle(run.path),
            "home": _in_bundle("."),
            "user_home": str(Path.home()),
            "data": shards and _in_bundle(shards),
            "starting_weights": weights and _in_bundle(weights),
            "python_path": list(map(_in_bundle, roots)),
            "files": {name: sha256_of(path) for name, path in named.items()},
        }
    # What the run has recorded counts, since a library may have been upgraded since.
    installed = {found.name.lower(): found.version for found in distributions()}
    versions = {name: run.record["environment"].get(name, now) for name, now in installed.items()}
    partial = out.with_name(f".{out.name}.partial")
    out.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        archive.writestr(
            "requirements.txt", "".join(f"{n}=={v}\n" for n, v in sorted(versions.items()))
        )
        for name, path in named.items():
            archive.write(path, name)
    partial.replace(out)
    echo(f"{out}: {len(named):,} files, {out.stat().st_size / 2**20:,.1f} MiB")


def _unpack(path: Path, root: Path) -> Record:
    damaged = f"{path}: is damaged, or no bundle"
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extract(_MANIFEST, root)
            manifest = read_record(root / _MANIFEST, "bundle")
            places = [manifest[key] for key in ("run", "home", "data", "starting_weights")]
            for name in filter(None, (*manifest["files"], *places, *manifest["python_path"])):
                if not (root / name).resolve().is_relative_to(root / "files"):
                    raise DataError(f"{damaged}: {name} points outside it. Make it again.")
            for name, sha256 in manifest["files"].items():
                if sha256_of(Path(archive.extract(name, root))) != sha256:
                    raise DataError(f"{damaged}: {name} has changed. Copy or make it again.")
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, NotImplementedError) as error:
        raise DataError(f"{damaged} ({describe(error)}). Copy or make it again.") from error
    (root / manifest["home"]).mkdir(parents=True, exist_ok=True)
    return manifest


def _moved(value: Any, root: Path, user_home: str) -> Any:
    """Point the absolute paths in settings at the bundle's copies."""
    if isinstance(value, dict):
        return {_moved(k, root, user_home): _moved(v, root, user_home) for k, v in value.items()}
    if isinstance(value, list):
        return [_moved(entry, root, user_home) for entry in value]
    if isinstance(value, str) and value.startswith(("/", "~/")) and value != "/":
        copy = f"{root}/files{user_home + value[1:] if value[0] == '~' else value}"
        if os.path.exists(copy.rpartition(":")[0] if is_user_code(copy) else copy):  # noqa: PTH110
            return copy
    return value


def _refuse_untrusted(path: Path, manifest: Record, result: Record, trust: bool) -> None:
    code = [name.removeprefix("files") for name in manifest["files"] if name.endswith(_IMPORTABLE)]
    if not code and is_user_code(
        json.dumps([result["settings"], second_run.dataset_settings(result)])
    ):
        code = ["files that its settings name"]
    if code:
        echo(f"{path}: reproducing it runs this code of its author's:{bullets(code)}")
    if code and not trust:
        raise DataError(f"{path}: is a zip file. Read its code, and add --trust to run that.")


def _checked_data(result: Record, given: Path | None, scratch: Path) -> Path:
    """`given` is a dataset's folder of shards, or its source."""
    dataset = result["settings"]["dataset"]
    if given and stored_fingerprint(given, dataset):
        data = fold_folder(given, result["settings"].get("fold"))
        data = data if data.exists() else given
    else:
        data = second_run.shard_again(result, str(given) if given else None, scratch)
    if not (found := with_fingerprint(data, dataset, result["data_fingerprint"])):
        raise DataError(
            f"{given or result['dataset']['source']}: is other data than the run was trained on. "
            "Name that with --data, or ask for a bundle made --with-data."
        )
    return found


def reproduce_bundle(path: Path, trust: bool, data: Path | None, **options: Any) -> bool:
    with tempfile.TemporaryDirectory(prefix="everyrank-") as temporary:
        root = Path(temporary).resolve()
        manifest = _unpack(path, root)
        folder, home = root / manifest["run"], root / manifest["home"]
        result = read_record(folder / "result.json", "result")
        _refuse_untrusted(path, manifest, result, trust)
        installed = {found.name.lower(): found.version for found in distributions()}
        for name, then in result["environment"].items():
            if name != "everyrank" and installed.get(name, then) != then:
                echo(f"the run used {name} {then}, not {installed[name]}: the bits may differ.")
        for key in {"settings", "dataset", "datasets"} & result.keys():
            result[key] = _moved(result[key], root, manifest["user_home"])
        for dataset in second_run.dataset_settings(result):
            if is_user_code(dataset["kind"]):
                dataset["kind"] = str(home / dataset["kind"])
        result |= {"output_dir": str(folder), "working_directory": str(home)}
        if manifest["starting_weights"]:
            result["starting_weights"] = str(root / manifest["starting_weights"])
        (folder / "result.json").write_text(json.dumps(result))
        roots = [str(root / name) for name in manifest["python_path"]]
        roots += filter(None, [os.environ.get("PYTHONPATH")])
        variables = {"PYTHONPATH": os.pathsep.join(roots)}
        data = data.absolute() if data else manifest["data"] and root / manifest["data"]
        shards = _checked_data(result, data, root)
        return reproduce(folder, data=shards, variables=variables, **options)
