"""`accelerate launch cpg3d/train.py`: the same as `cpg3d train`."""

import sys
from pathlib import Path

if not __package__:
    # For a script, sys.path[0] is the package directory, so `import cpg3d` would fail or find another installation.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from cpg3d.__main__ import main
from cpg3d.training.supervisor import detach_from_launcher

if __name__ == "__main__":
    detach_from_launcher()
    main(["train", *sys.argv[1:]])
