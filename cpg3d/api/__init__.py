"""The functions that `cpg3d` exports. Each validates its options as the corresponding command does.

Modules that import torch are imported where they are needed, so that the command line starts quickly.
"""
