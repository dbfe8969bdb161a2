"""Runs `snakemake --lint`, which has no way to waive a rule, and fails on all but these."""

import re
import subprocess
import sys

WAIVED = {
    # Jobs import the everyrank that planned them, and a run records its libraries' versions.
    "Specify a conda environment or container for each rule",
}

done = subprocess.run([sys.executable, "-m", "snakemake", "--lint"], capture_output=True, text=True)
output = done.stdout + done.stderr
found = set(re.findall(r"^ +\* (.*?)\.?:$", output, re.MULTILINE))
if found - WAIVED or (done.returncode and not found):
    sys.exit(f"{output}\nNot waived: {sorted(found - WAIVED)}")
print(f"snakemake --lint: nothing beyond the {len(found)} waived rules")
