"""Write the music that a piano run's settings ask for."""

import sys

from everyrank.cli import main

if __name__ == "__main__":
    sys.exit(main(["follow-up", "generate", *sys.argv[1:]]))
