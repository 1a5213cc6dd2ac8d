"""Passing the options of a command or of a request on to `Reconstructor`."""

from typing import Any

from pydantic import BaseModel

from cpg3d.inference.reconstructor import ReconstructOptions


def select_model_options(options: BaseModel) -> dict[str, Any]:
    """Return the fields of `options` that are keys of `ReconstructOptions`. None leaves a key at its default."""
    return {key: value for key, value in options if key in ReconstructOptions.__annotations__ and value is not None}
