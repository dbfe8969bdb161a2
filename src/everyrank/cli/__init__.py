"""The `everyrank` command."""

from everyrank.utils.lazy import lazy_exports

# Late, so that a job's script does not wait for the other commands.
__getattr__ = lazy_exports(__name__, {"main": "everyrank.cli.parser"})
