"""Write a small synthetic dataset: python training/synthesize.py DIRECTORY."""

import argparse
from pathlib import Path

from ecam.imaging.synthetic import write_synthetic_dataset

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="output directory for the frames, the masks and manifest.csv")
    print(f"Wrote {write_synthetic_dataset(parser.parse_args().directory)}")
