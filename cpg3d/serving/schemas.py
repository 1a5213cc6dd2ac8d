"""The query and the response bodies of the endpoint. The class names appear in /openapi.json."""

from typing import Literal

from pydantic import BaseModel, Field

from cpg3d.config.schema import DEFAULT_NEAREST_COUNT, MAX_NEAREST_COUNT, ExportFormat
from cpg3d.inference.reconstructor import CandidateSet, ShapeKind


class ReconstructQuery(BaseModel, extra="forbid"):
    format: Literal[ExportFormat, "png"] | None = Field(None, description="return this file instead of the record")
    size: float | None = Field(None, allow_inf_nan=False, description="the mesh's longest extent in millimetres")
    height: float | None = Field(None, allow_inf_nan=False, description="its height in millimetres, instead of size")
    max_faces: int | None = Field(None, description="decimate a mesh that has more faces")
    shape: ShapeKind | None = Field(None, description="the result without a match; the default is the command's")
    match: bool = Field(True, description="false declares no match, even for an object in the bank")
    match_threshold: float | None = Field(None, description="the minimum score of a match, from 0 to 1")
    candidates: CandidateSet | None = Field(None, description="the shapes to rank; by default the added ones, if any")
    candidate: int | None = Field(None, description="return the shape of this rank in `nearest`, from 1, as the match")
    nearest: int = Field(DEFAULT_NEAREST_COUNT, ge=0, le=MAX_NEAREST_COUNT, description="number of bank shapes to list")
    pictures: bool = Field(False, description="add the data that the page displays; its format is not stable")


class FittedShape(BaseModel):
    id: str
    category: str = Field(alias="class")
    source: str | None
    score: float = Field(description="how well it explains the photos, at most 1")
    stretch: list[float] = Field(description="the factors on its width, height and depth, relative to the height's")


class NearestShape(BaseModel):
    id: str
    category: str = Field(alias="class")
    score: float = Field(description="from 0.5, the probability that it is the object; below, its resemblance")
    source: str | None
    size: list[float] | None = Field(description="width, height and depth in the source file")


class Record(BaseModel):
    photos: list[str]
    files: list[str] = Field(description="always empty, since the server writes no files")
    camera: dict[str, float] | None = Field(description="azimuth, elevation, roll and distance of the first photo")
    cameras: list[dict[str, float] | None]
    shape: Literal[ShapeKind, "match"] = Field(description="the origin of the geometry")
    fitted: FittedShape | None = Field(description="the bank shape that was fitted to the photos")
    match: str | None = Field(description="the id of the bank shape that the object was recognised as")
    nearest: list[NearestShape]
    doubts: list[str] = Field(description="warnings that the result may be unreliable")


class ErrorResponse(BaseModel):
    detail: str
