"""Export trained weights to an ONNX file. Equivalent to `ecam export`."""

import sys

from ecam_cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
