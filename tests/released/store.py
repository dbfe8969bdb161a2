"""Stores a release's outputs as fixtures, from 4554455 on: python tests/released/store.py COMMIT

The release's own code, taken from git, writes every file.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "support"))
from helpers import check_out, mesh, run, tar_of, write_idx, write_songs, zstd

HERE = Path(__file__).parent.absolute()
# Trains one run, and dies as a kill would once step 8 is saved.
KILLED = """
import os, runpy, sys
from everyrank.train.checkpoint.writer import CheckpointWriter as Writer
write = Writer.write
def write_and_die(self, strategy, state, history, *more):
    write(self, strategy, state, history, *more)
    self.wait()
    if history.step == 8:
        os._exit(1)
Writer.write = write_and_die
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def main(commit):
    with tempfile.TemporaryDirectory() as temporary:
        release, folder = check_out(commit, Path(temporary, "release")), Path(temporary, "study")
        write_idx(folder / "sources/images", count=10, side=6)
        write_songs(folder / "sources/songs", count=4)
        (folder / "sources/existing").mkdir()
        members = {f"{n}.pkl": pickle.dumps(mesh(n, vertices=5)) for n in range(3)}
        (folder / "sources/existing/shard_0.tar.zst").write_bytes(zstd(tar_of(members)))
        shutil.copy(HERE / "study.yaml", folder)

        where = {"cwd": folder, "env": {"PYTHONPATH": str(release / "src")}}
        targets = ["finished", "plain", "audit_images", "audit_songs", "audit_existing"]
        options = ["--snakefile", release / "Snakefile", "--cores", 2, "--configfile", "study.yaml"]
        run(sys.executable, "-m", "snakemake", *targets, *options, **where)
        train = [release / "scripts/train.py", "study.yaml", "unfinished"]
        run(sys.executable, "-c", KILLED, *train, check=False, **where)

        left_out = (".snakemake", ".lock", "logs", "plots", "stamps", "report.html", "studies")
        shutil.copytree(folder, HERE / commit, ignore=shutil.ignore_patterns(*left_out))


if __name__ == "__main__":
    main(sys.argv[1])
