"""The options of each command. A field is an option, and its docstring is the option's help.

The conversion commands use `cpg3d.config.convert.ConvertConfig`, which is also the schema of a recipe file.
"""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from cpg3d.config.convert import Axis, AxisOptions, RetrieverConfig, Task
from cpg3d.config.mesh_size import MIN_FACE_LIMIT
from cpg3d.config.options import Option
from cpg3d.config.paths import parse_output_file
from cpg3d.config.schema import (
    DEFAULT_NEAREST_COUNT,
    MAX_NEAREST_COUNT,
    BaseConfig,
    EvalConfig,
    ExportFormat,
    LocalPath,
    ModelPath,
    ReadablePath,
    Split,
)

OutputFile = Annotated[Path, AfterValidator(parse_output_file)]
OutputFileOption = Annotated[OutputFile | None, Option("FILE")]
JsonFileOption = Annotated[OutputFile | None, Option("FILE", flag="--json")]
FormatsOption = Annotated[tuple[ExportFormat, ...], Option(argparse_overrides={"action": "append", "nargs": None})]
RunArgument = Annotated[
    ModelPath,
    Field(description="A run directory, its bundle, or `hf://OWNER/NAME`."),
    Option("RUN", is_positional=True),
]
ConfigOption = Annotated[
    str,
    Field(description="A YAML file, or a preset: res32, res64, res128, fast, large or demo."),
    Option("CONFIG"),
]
OverridesArgument = Annotated[tuple[str, ...], Option("key=value", is_positional=True)]
ViewsOption = Annotated[
    PositiveInt | None,
    Field(description="Evaluate the first N views of each shape. Default: all."),
    Option("N"),
]
UpAxisOption = Annotated[
    Axis | None,
    Field(description="The meshes' up axis. Default: that of the training meshes."),
    Option("AXIS"),
]
FrontAxisOption = Annotated[
    Axis | None,
    Field(description="The axis that the meshes face, as in `--front=-y`. Default: that of the training meshes."),
    Option("AXIS"),
]
SourceMeshesOption = Annotated[
    LocalPath | None,
    Field(description="The bank's source meshes. A matched or fitted shape is then that mesh, not its grid."),
    Option("DIR"),
]
BenchmarkSection = Literal["steps", "loader", "inference"]

STDOUT_PATH = Path("-")
"""The value of `bank list --json` without a file name."""

PHOTO_EVALUATION_KEYS = {"run", "photos", "meshes", "up", "front", "shape", "matching", "json_file", "together"}
"""The EvaluateOptions that apply to `--photos`."""

NETWORK_EVALUATION_KEYS = {"masked", "priors", "mismatched_priors", "card", "save_predictions"}
"""The EvaluateOptions of `--data` that do not apply to `--predictions`."""


class CommandOptions(BaseConfig):
    # A process runs one command, so it builds the validator of only that command's class.
    model_config = ConfigDict(defer_build=True)


class TrainOptions(CommandOptions):
    config: ConfigOption
    overrides: OverridesArgument = ()
    """Settings, such as `data.path=DATA run.dir=RUN`."""
    dry_run: bool = False
    """Run a few steps, write nothing, and print the estimated time, memory and disk space."""


class EvaluateOptions(CommandOptions, EvalConfig):
    run: Annotated[ModelPath | None, Option("RUN", is_positional=True)] = None
    """A run directory, its bundle, or `hf://OWNER/NAME`."""
    predictions: Annotated[LocalPath | None, Option("DIR")] = None
    """Score another method's grids or meshes, DIR/ID/VIEW.EXTENSION, instead of RUN."""
    data: Annotated[ReadablePath | None, Option("DATA")] = None
    """The dataset to evaluate on. Either this or `--photos` is required."""
    photos: Annotated[LocalPath | None, Option("DIR")] = None
    """A directory with ID.jpg or ID/ANY.jpg for each mesh ID."""
    meshes: Annotated[LocalPath | None, Option("DIR")] = None
    """The ground-truth meshes of `--photos`."""
    up: UpAxisOption = None
    front: FrontAxisOption = None
    shape: Literal["network", "fitted"] | None = None
    """The shape to score for `--photos` without a match. Default: the one that `reconstruct` chooses."""
    matching: bool = False
    """Score how `--photos` are matched, with `--meshes` added to the bank."""
    card: bool = False
    """Write the scores to the bundle's model card."""
    save_predictions: Annotated[LocalPath | None, Option("DIR")] = None
    """Write each predicted grid to DIR/ID/VIEW.npy."""
    json_file: JsonFileOption = None
    """Write the result as JSON."""
    csv: OutputFileOption = None
    """Write each sample's scores as CSV."""
    latex: OutputFileOption = None
    """Write the tables as LaTeX."""
    report: OutputFileOption = None
    """Write an HTML report."""

    @property
    def eval_config(self) -> EvalConfig:
        """The options that define the protocol, without the inputs and outputs."""
        return EvalConfig(**{key: getattr(self, key) for key in EvalConfig.model_fields})

    @property
    def input_key(self) -> str:
        """The option that determines which others apply."""
        if self.photos:
            return "photos"
        return "predictions" if self.predictions else "data"

    def find_inapplicable_keys(self) -> set[str]:
        """Return the keys with a non-default value that do not apply to `input_key`."""
        fields = type(self).model_fields
        changed_keys = {key for key, field in fields.items() if getattr(self, key) != field.default}
        if self.photos:
            return changed_keys - PHOTO_EVALUATION_KEYS
        photo_keys = {"meshes", "shape", "matching"}
        return changed_keys & (photo_keys | (NETWORK_EVALUATION_KEYS if self.predictions else {"up", "front"}))

    @model_validator(mode="after")
    def check_inputs(self) -> Self:
        if bool(self.run) == bool(self.predictions):
            raise ValueError("exactly one of RUN and --predictions is required")
        if bool(self.data) == bool(self.photos):
            raise ValueError("exactly one of --data and --photos is required")
        if self.photos and not self.meshes:
            raise ValueError("--photos requires --meshes")
        if self.shape and self.matching:
            raise ValueError("--shape does not go with --matching")
        return self


class StudyOptions(CommandOptions):
    study: Annotated[str, Option("STUDY", is_positional=True)]
    """The name of a study, or a sweep such as `optim.lr=1e-3,3e-3`."""
    overrides: OverridesArgument = ()
    """Settings for every row, such as `data.path=DATA`."""
    config: ConfigOption
    out: Annotated[LocalPath, Option("DIR")]
    """The directory for the runs. Studies that share it reuse each other's runs."""
    seeds: Annotated[PositiveInt, Option("N")] = 3
    """Number of consecutive seeds, starting at `train.seed`."""
    split: Literal["val", "test"] | None = None
    """The split to evaluate. Default: test for a study, val for a sweep."""
    views: ViewsOption = None


class CompareOptions(CommandOptions):
    runs: Annotated[tuple[ModelPath, ...], Option("RUN", is_positional=True)]
    """Run directories, bundles, or directories of predictions."""
    data: Annotated[ReadablePath | None, Option("DATA")] = None
    """Also evaluate each run on this dataset."""
    split: Split = "test"
    """The split of `--data` to evaluate."""
    views: ViewsOption = None


class ReconstructOptions(CommandOptions):
    run: RunArgument
    images: Annotated[tuple[LocalPath, ...], Option("IMAGE", is_positional=True)]
    """Image files, or directories of them."""
    out: Annotated[LocalPath, Option("DIR")]
    """The output directory, for NAME.FORMAT and NAME.preview.png."""
    format: FormatsOption = ("glb",)
    """The output format. Repeat the option for several."""
    size: Annotated[PositiveFloat | None, Option("LENGTH")] = None
    """The mesh's longest extent in millimetres. GLB stores it in metres, and other formats store the number."""
    height: Annotated[PositiveFloat | None, Option("LENGTH")] = None
    """The mesh's height, in the unit of `--size` and instead of it. Without either, a match has its real size."""
    max_faces: Annotated[Annotated[int, Field(ge=MIN_FACE_LIMIT)] | None, Option("N")] = None
    """Decimate a mesh that has more than N faces."""
    mask: Annotated[LocalPath | None, Option("PATH")] = None
    """An image that is white on the object, or a directory of masks with the images' names."""
    box: Annotated[tuple[float, float, float, float] | None, Option(("LEFT", "TOP", "RIGHT", "BOTTOM"))] = None
    """Crop each image to this box, in pixels."""
    remove_background: bool = False
    """Give the model the object without its background."""
    together: bool = False
    """The image files show one object, and so do the images of each directory."""
    shape: Literal["network", "fitted"] | None = None
    """The result for an object without a match. Default: fitted with `--meshes` or a large bank, or else network."""
    meshes: SourceMeshesOption = None
    match: bool = True
    """For an object that is in the bank, return the bank's shape unchanged. Default: enabled."""
    match_threshold: Annotated[Annotated[float, Field(ge=0, le=1)] | None, Option("SCORE")] = None
    """The minimum score of a match, from 0 to 1. Default: 0.5."""
    candidates: Literal["all", "added"] | None = None
    """The shapes to rank and match: the whole bank, or those of `bank add`. Default: added, if there are any."""
    candidate: Annotated[Annotated[int, Field(ge=1, le=MAX_NEAREST_COUNT)] | None, Option("N")] = None
    """Return the Nth nearest shape as the match, whatever its score."""
    nearest: Annotated[int, Field(ge=0, le=MAX_NEAREST_COUNT), Option("N")] = DEFAULT_NEAREST_COUNT
    """Number of nearest shapes of the bank to list."""
    json_file: JsonFileOption = None
    """Write a JSON record for each result."""
    overwrite: bool = False
    """Also replace files that are not unmodified results of cpg3d."""


class ServeOptions(CommandOptions):
    run: RunArgument
    host: str = "127.0.0.1"
    """The address to listen on. There is no authentication."""
    port: int = 7860
    """The port to listen on."""
    meshes: SourceMeshesOption = None


class BankAddOptions(CommandOptions, AxisOptions):
    run: Annotated[RunArgument, Field(description="A run directory or its bundle.")]
    meshes: Annotated[tuple[LocalPath, ...], Option("MESH", is_positional=True)]
    """Mesh files, or directories with the layout of `shard meshes`."""
    up: UpAxisOption = None
    front: FrontAxisOption = None
    replace: bool = False
    """Replace a shape of the same name whose mesh has changed."""


class BankRemoveOptions(CommandOptions):
    run: Annotated[RunArgument, Field(description="A run directory or its bundle.")]
    names: Annotated[tuple[str, ...], Option("NAME", is_positional=True)]
    """CLASS/ID, an id, or CLASS/ for a whole class."""


class BankListOptions(CommandOptions):
    run: RunArgument
    json_file: Annotated[
        OutputFile | None, Option("FILE", flag="--json", argparse_overrides={"nargs": "?", "const": STDOUT_PATH})
    ] = None
    """Print every field as JSON, or write that to FILE."""


class BenchOptions(CommandOptions):
    json_file: JsonFileOption = None
    """Write all measurements as JSON."""
    presets: Annotated[tuple[str, ...], Option("NAME")] = ("res32", "res64", "res128", "fast", "demo")
    """Presets or YAML files to time."""
    only: tuple[BenchmarkSection, ...] = get_args(BenchmarkSection)
    """The sections to run."""
    run: Annotated[ModelPath | None, Option("RUN")] = None
    """The model to time inference with. Default: an untrained `fast`."""
    seconds: float = 1
    """Minimum duration of each measurement."""
    repeats: Annotated[int, Option("N")] = 3
    """Minimum number of timings in each measurement."""


class InitOptions(CommandOptions):
    directory: Annotated[LocalPath, Option("DIR", is_positional=True)] = Path()
    """The directory to copy the templates into. Default: the working directory."""


class PriorsOptions(CommandOptions):
    data: Annotated[LocalPath, Option("DATA", is_positional=True)]
    """The dataset directory."""
    retriever: RetrieverConfig = RetrieverConfig()
    task: Annotated[Task | None, Option("I/N")] = None
    """Only extract partition I of N of the features. A final run without this option completes the prior set."""
    rankings: Annotated[LocalPath | None, Option("FILE")] = None
    """Import your own retriever's priors: JSON Lines of `{"id": ID, "view": N, "priors": [ID, ...]}`."""
    allow_overfit: bool = False
    """Import them even if they are better for training shapes than for the others."""

    @model_validator(mode="after")
    def check_task(self) -> Self:
        if self.task and self.rankings:
            raise ValueError("--task does not go with --rankings")
        return self


class VerifyOptions(CommandOptions):
    data: Annotated[ReadablePath, Option("DATA", is_positional=True)]
    """The dataset's directory or URL."""


class InfoOptions(CommandOptions):
    data: Annotated[ReadablePath, Option("DATA", is_positional=True)]
    """The dataset's directory or URL."""
    sheet: OutputFileOption = None
    """The PNG to write. Default: DATA's name with `.sheet.png`."""

    @property
    def sheet_path(self) -> Path:
        return self.sheet or Path(f"{self.data.resolve().name}.sheet.png")
