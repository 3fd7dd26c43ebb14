"""Build a TensorRT engine. Equivalent to `ecam build-engine`."""

import sys

from ecam_cli import main

if __name__ == "__main__":
    sys.exit(main(["build-engine", *sys.argv[1:]]))
