"""Run `ecam train` as a script, for example under torchrun."""

import sys

from ecam_cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
