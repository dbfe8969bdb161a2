"""`everyrank.run_study`: the pipeline from a script or a notebook."""

import html
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from everyrank.report.table_files import Tables, load_tables
from everyrank.study.loading import load_study
from everyrank.utils.errors import EveryrankError
from everyrank.utils.installation import SNAKEFILE

# Ours go on until Snakemake's account of the failed rule begins.
_ERROR = re.compile(r"^error: (.*?)(?=^(?:error: |\[|RuleException|Error in )|\Z)", re.M | re.S)
_LAST_CHARACTERS = 2000


def _run(command: list[str]) -> tuple[int, str]:
    """In a session of its own, since a notebook interrupts only its kernel."""
    lines: list[str] = []

    def show() -> None:
        for line in job.stdout or ():
            lines.append(line)
            print(line, end="", flush=True)

    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options |= {"stdin": subprocess.DEVNULL, "errors": "replace", "start_new_session": True}
    # A kernel names its own backend there, which the report's process could not load.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with subprocess.Popen(command, env=environment, **options) as job:
        try:
            show()
        except KeyboardInterrupt:
            try:
                os.killpg(job.pid, signal.SIGINT)  # The ranks save their step, and end.
                show()
                job.wait()
            finally:
                with suppress(ProcessLookupError):  # All have ended, unless interrupted again.
                    os.killpg(job.pid, signal.SIGKILL)
            raise
    return job.returncode, "".join(lines)


def _show_inline(report: Path) -> None:
    if "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython():
        from IPython.display import display

        page = html.escape(report.read_text(encoding="utf-8"))
        frame = f'<iframe srcdoc="{page}" style="width: 100%; height: 40em; border: 0"></iframe>'
        display({"text/html": frame, "text/plain": f"Report: {report.absolute()}"}, raw=True)


def run_study(study: str | Path | Mapping[str, Any], cores: int | None = None) -> Tables:
    """Run a study file, or a dict like one, and return what `load_tables` does.

    It runs the same rules as `snakemake`, on all cores unless told otherwise. A failure raises
    `EveryrankError` with the job's message. After an interrupt, the same call resumes.
    """
    if not isinstance(study, Mapping):
        path = Path(study).expanduser()
        return _run_pipeline(path, load_study(path).layout.root, cores)
    text = json.dumps(dict(study), default=_as_json, ensure_ascii=False)
    results = load_study(overrides=json.loads(text)).layout.root
    results.mkdir(parents=True, exist_ok=True)
    path = results / "study-from-python.json"
    try:
        path.touch(0o600)  # It may hold a URL's password.
        path.write_text(text, encoding="utf-8")
        return _run_pipeline(path, results, cores)
    finally:
        path.unlink(missing_ok=True)


def _run_pipeline(path: Path, results: Path, cores: int | None) -> Tables:
    command = [sys.executable, "-m", "snakemake", "all", "--snakefile", SNAKEFILE]
    command += ["--cores", str(cores or "all"), "--quiet", "rules", "progress", "host"]
    status, output = _run([*command, "--configfile", str(path)])
    if status:
        errors = dict.fromkeys(error.strip() for error in _ERROR.findall(output))
        raise EveryrankError("\n".join(errors) or output[-_LAST_CHARACTERS:])
    _show_inline(results / "report.html")
    return load_tables(results)


def _as_json(value: Any) -> Any:
    """A notebook's values are often paths, ranges and NumPy's numbers or arrays."""
    if isinstance(value, range) or hasattr(value, "tolist"):
        return list(value) if isinstance(value, range) else value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise EveryrankError(
        f"a study cannot hold {value!r}. Ranks are other processes, so put a class in a file, as "
        "with %%writefile, and name it as file.py:ClassName."
    )
