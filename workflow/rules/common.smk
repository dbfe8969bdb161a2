import re
import sys

PYTHON = sys.executable
SCRIPTS = pipeline.scripts
STUDY = pipeline.layout.snapshot
