"""`python -m everyrank.cli`."""

import sys

from everyrank.cli import main

sys.exit(main())
