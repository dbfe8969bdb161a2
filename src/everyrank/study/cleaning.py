"""`everyrank clean`: the only command that deletes finished weights."""

from pathlib import Path

from tqdm import tqdm

from everyrank.study import store
from everyrank.study.layout import Layout
from everyrank.study.run_folder import RunFolder
from everyrank.utils.errors import DataError
from everyrank.utils.progress import echo
from everyrank.utils.storage import read_record, remove_folder


def _planned(layout: Layout) -> list[Path]:
    """Return the outputs of each study file, as the pipeline last started it."""
    plans = [read_record(path, "plan") for path in layout.root.glob("studies/*/plan.json")]
    latest = {str(plan["files"]): plan for plan in sorted(plans, key=lambda plan: plan["time"])}
    return [layout.root / path for plan in latest.values() for path in plan["stored"]]


def _in_use(layout: Layout) -> set[Path]:
    """Return what a study or a shown result needs, and all that those runs were made from."""
    waiting = [*_planned(layout), *layout.root.glob("data/*"), *layout.links.glob("data/*")]
    for folder in map(RunFolder, layout.run_folders()):
        shown = folder.result()
        waiting += [stored.path for stored in folder.stored() if stored.result() == shown]
        waiting.append(folder.path)
    used = set[Path]()
    while waiting:
        if (path := waiting.pop()).is_symlink():
            used.add(path.parent.resolve() / path.name)
        if (path := path.resolve()) in used:
            continue
        used.add(path)
        if result := (folder := RunFolder(path)).result():
            if shards := folder.shards_of(result):
                waiting += [*shards.parents[:2], shards, *shards.glob("*")]
            used_weights = result.get("used_weights", {}).values()
            for earlier in filter(None, (result["starting_weights"], *used_weights)):
                holders = (
                    RunFolder.holding(p.parent) for p in folder.weights_like(earlier, result)
                )
                waiting += [holder.path for holder in holders if holder]
    return used


def _bytes_freed(folder: Path, seen: set[int]) -> int:
    """A file with several links counts once."""
    files = {status.st_ino: status.st_size for status in map(Path.lstat, folder.rglob("*"))}
    size = sum(size for inode, size in files.items() if inode not in seen)
    seen.update(files)
    return size


def clean(layout: Layout, delete: bool) -> None:
    if not layout.store.is_dir():
        raise DataError(f"{layout.root}: has no store/. Name a study's results folder.")
    if delete:
        store.lock(layout)
        if busy := [path for path in layout.run_folders() if RunFolder(path).is_locked()]:
            raise DataError(f"{busy[0]}: a job is training here. Wait, or stop it.")
    used, seen = _in_use(layout), set[int]()
    patterns = ("runs/*/*/[!.]*", "trials/*/*/[!.]*", "data/*/[!.]*")
    stored = sorted(path for pattern in patterns for path in layout.store.glob(pattern))
    folders = [path for path in stored if path.is_dir() and not path.is_symlink()]
    for path in filter(lambda path: path.resolve() in used, folders):
        _bytes_freed(path, seen)
    sizes = {path: _bytes_freed(path, seen) for path in folders if path.resolve() not in used}
    sizes = {path: size for path, size in sizes.items() if any(path.iterdir())}
    for path, size in sizes.items():
        echo(f"{tqdm.format_sizeof(size, 'B'):>9}  {path}")
        if delete:
            remove_folder(path)
    total = tqdm.format_sizeof(sum(sizes.values()), "B")
    if not sizes:
        echo("Nothing is superseded.")
    else:
        echo(f"Deleted {total}." if delete else f"Add --yes to delete these, and free {total}.")
