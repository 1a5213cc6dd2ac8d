"""`python -m cpg3d.shard`: the same as `cpg3d shard`."""

import sys

from cpg3d.__main__ import main

if __name__ == "__main__":
    main(["shard", *sys.argv[1:]])
