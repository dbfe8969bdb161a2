"""`python -m everyrank`, which is also how torchrun starts a job by hand."""

import sys

from everyrank.cli import main

sys.exit(main())
