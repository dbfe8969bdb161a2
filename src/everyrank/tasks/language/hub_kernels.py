"""Keeps transformers from downloading kernels: code that nothing pins or records."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

from everyrank.utils.installation import is_users_file

# Every download goes through one function, which transformers reaches under two names.
_DOWNLOADERS = {"kernels": "get_kernel", "transformers.integrations.hub_kernels": "get_kernel_hub"}


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise ImportError(
        f"everyrank does not download the kernel {name} from the Hugging Face Hub. Install it as "
        "a package, or set USE_HUB_KERNELS=YES"
    )


def _block(module: ModuleType) -> None:
    """A user's own `kernels.py` downloads nothing."""
    if not (module.__name__ == "kernels" and is_users_file(module.__file__ or "")):
        setattr(module, _DOWNLOADERS[module.__name__], _refuse)


class _BlockOnImport(SourceFileLoader):
    """An import hook: importing those modules would cost seconds in a task that uses neither."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _DOWNLOADERS else None
        if spec is None or spec.origin is None:
            return None
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _block(module)


def block_hub_kernels() -> None:
    """Call this before a model's module is imported, since GPT-Neo's fetches a kernel on import.

    transformers reads `USE_HUB_KERNELS` for some kernels only, and not for flash attention.
    """
    if os.environ.setdefault("USE_HUB_KERNELS", "NO").upper() in ("1", "ON", "YES", "TRUE"):
        return
    for name in _DOWNLOADERS.keys() & sys.modules.keys():
        _block(sys.modules[name])
    if _BlockOnImport not in sys.meta_path:
        sys.meta_path.insert(0, _BlockOnImport)
