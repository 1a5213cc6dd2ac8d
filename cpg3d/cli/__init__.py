"""Argument parsing. Each command's module has `parse_arguments`, and a `main` that calls the library.

Library modules are imported inside `main`, so that `--help` and invalid options do not wait for torch.
"""
