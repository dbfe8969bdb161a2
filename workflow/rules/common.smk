import re
import sys
from pathlib import Path

PYTHON = sys.executable
SCRIPTS = Path(workflow.basedir) / "scripts"
STUDY = pipeline.layout.snapshot


onstart:
    pipeline.start()


onsuccess:
    pipeline.conclude()


onerror:
    pipeline.conclude()
