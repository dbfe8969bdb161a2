"""Every use of Snakemake beyond its documented rule language. Check it when raising its bound."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from snakemake.logging import ColorizingTextHandler, logger
from snakemake_interface_logger_plugins.common import LogEvent


class Snakemake:
    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.is_a_module: bool = not workflow.modifier.is_main_snakefile()

    @property
    def folder(self) -> Path:
        """Of the Snakefile that was started."""
        return Path(self._workflow.basedir)

    @property
    def config_files(self) -> list[Path]:
        return list(self._workflow.config_settings.configfiles or ())

    @property
    def config_overrides(self) -> dict[str, Any]:
        return dict(self._workflow.config_settings.config or {})

    @property
    def default_resources(self) -> dict[str, str]:
        given = getattr(self._workflow.resource_settings.default_resources, "args", ())
        return {name: value for name, _, value in (entry.partition("=") for entry in given)}

    @property
    def has_gpu_profile(self) -> bool:
        """The profile sets two marks. A second profile or a flag may replace one of them."""
        scattered = self._workflow.resource_settings.overwrite_scatter
        return (
            self.default_resources.get("device") == "cuda" or "everyrank_gpu_profile" in scattered
        )

    @property
    def cores(self) -> int | None:
        return self._workflow.resource_settings.cores

    @property
    def is_main_process(self) -> bool:
        """False where Snakemake has started itself to run one job, as on a cluster's node."""
        return self._workflow.is_main_process

    @property
    def on_cluster(self) -> bool:
        """Valid once jobs are being made: while it reads the rules, Snakemake has no executor."""
        return self._workflow.non_local_exec or self._workflow.remote_exec

    @property
    def is_dry_run(self) -> bool:
        return self._workflow.dryrun

    @property
    def runs_jobs(self) -> bool:
        """False for a dry run, and for --dag, --summary, --report and the like."""
        return self._workflow.executor_plugin is not None and not self.is_dry_run

    def default_to(self, rule: str) -> None:
        """An included Snakefile's default target is ignored, even if the outer one has no rule."""
        prepare = self._workflow._prepare_dag

        def prepare_with_default(*arguments: Any, **options: Any) -> None:
            self._workflow.default_target = self._workflow.default_target or rule
            prepare(*arguments, **options)

        self._workflow._prepare_dag = prepare_with_default

    def has_rule_for(self, path: Path) -> bool:
        """Valid once all rules are read."""
        return any(rule.is_producer(str(path)) for rule in self._workflow.rules)

    def show_only(self, started: Callable[[str], None]) -> None:
        """Cut Snakemake's own output to warnings and errors, and report each job that starts."""

        def keeps(record: Any) -> bool:
            if getattr(record, "event", None) == LogEvent.JOB_INFO:
                started(f"{record.rule_name} {record.wildcards.get('run', '')}".strip())
            return record.levelno >= logging.WARNING or "Nothing to be done" in str(record.msg)

        for handler in logger.handlers:
            if isinstance(handler, ColorizingTextHandler):
                handler.addFilter(keeps)

    def around_planning(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """Call these once the command line is known, before and after jobs are chosen."""
        choose_jobs = self._workflow._build_dag

        def planning() -> None:
            before()
            choose_jobs()
            after()

        self._workflow._build_dag = planning

    def around_jobs(self, start: Callable[[], None], end: Callable[[], None]) -> None:
        """As `onstart`, `onsuccess` and `onerror`, but in a module too, and beside a user's."""

        def with_ours(ours: Callable[[], None], theirs: Callable[[Any], None]) -> Any:
            def handler(log: Any) -> None:
                ours()
                theirs(log)

            return handler

        for name, ours in (("_onstart", start), ("_onsuccess", end), ("_onerror", end)):
            setattr(self._workflow, name, with_ours(ours, getattr(self._workflow, name)))

    def forced_outputs(self) -> set[str]:
        """Return what --forcerun, --force and --forceall have asked for by name."""
        return set(map(str, self._workflow.dag.forcefiles))

    def outputs_of_forced_rules(self) -> set[str]:
        """Valid after planning."""
        dag = self._workflow.dag
        return {str(path) for job in dag.jobs if job.rule in dag.forcerules for path in job.output}

    def force_outputs(self, outputs: Iterable[str]) -> None:
        """Have those of these outputs made that the targets need, whatever their age."""
        self._workflow.dag.forcefiles.update(outputs)

    def overlook_changed_inputs(self, outputs: Iterable[str]) -> None:
        """Do not have these made again merely because their job lists other inputs than it did."""
        persistence, settled = self._workflow.persistence, set(outputs)
        has_changed = persistence._input_changed
        persistence._input_changed = lambda job, file=None: (
            str(file) not in settled and has_changed(job, file=file)
        )

    def rerun_incomplete_jobs(self) -> None:
        self._workflow.dag_settings.force_incomplete = True

    def count_jobs_to_run(self) -> int:
        return len(list(self._workflow.dag.needrun_jobs()))

    def memory_of_jobs_to_run(self) -> dict[str, int]:
        jobs = (job for job in self._workflow.dag.needrun_jobs() if not job.is_local)
        asked = {job.name: job.resources.get("mem_mb") for job in jobs}
        return {name: megabytes for name, megabytes in asked.items() if isinstance(megabytes, int)}

    def jobs_to_run(self) -> dict[str, str]:
        """Return the rule's name for each output, or log, of the jobs that are still undone."""
        jobs = self._workflow.dag.needrun_jobs()
        return {os.fspath(path): job.name for job in jobs for path in job.output or job.log}
