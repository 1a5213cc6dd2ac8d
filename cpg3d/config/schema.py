"""The settings of training and evaluation. The defaults are the paper's model and recipe at 32^3."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from cpg3d.config.options import Option
from cpg3d.config.paths import parse_local_path, parse_model_path, parse_readable_path, parse_writable_path

RESOLUTIONS = (32, 64, 128)
"""The supported grid resolutions."""

PRIOR_RESOLUTION = 32
"""The resolution of the priors' grids, at every output resolution."""

MAX_PRIORS = 10
"""The number of priors that a prior set stores for each view."""

DEFAULT_NEAREST_COUNT = 5
"""The number of nearest bank shapes that a reconstruction lists."""

MAX_NEAREST_COUNT = 32
MAX_PHOTOS_PER_OBJECT = 32

OCCUPANCY_THRESHOLD = 0.4
"""A voxel is occupied if its probability is above this."""

DEFAULT_CACHE_GB = 20
"""The size limit of a node's dataset cache."""

ExportFormat = Literal["glb", "obj", "stl", "ply", "binvox", "npy"]
EXPORT_FORMATS: tuple[str, ...] = get_args(ExportFormat)

SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d+(\.\d*)?[eE]\+?\d+")


class NoModelEffect:
    """`Annotated` metadata for a setting or a section for which `affects_model` is false."""


def validate_resolution(value: int) -> int:
    if value not in RESOLUTIONS:
        raise ValueError("must be 32, 64 or 128")
    return value


Resolution = Annotated[int, AfterValidator(validate_resolution)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Split = Literal["train", "val", "test"]
LocalPath = Annotated[Path, AfterValidator(parse_local_path)]
ReadablePath = Annotated[Path, AfterValidator(parse_readable_path)]
WritablePath = Annotated[Path, AfterValidator(parse_writable_path)]
ModelPath = Annotated[Path, AfterValidator(parse_model_path)]
FourWidths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
FiveWidths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt]
Tracker = Literal["tensorboard", "wandb", "mlflow"]


class BaseConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def parse_scientific_notation(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Accept a string such as `1e3` for an integer field."""
        try:
            return handler(value)
        except ValidationError:
            if isinstance(value, str) and SCIENTIFIC_NOTATION_PATTERN.fullmatch(value):
                return handler(float(value))
            raise


class DataConfig(BaseConfig):
    path: Annotated[ReadablePath, NoModelEffect] = Path("shards/shapenet13")
    """The dataset's directory or URL."""
    stage_to: Annotated[LocalPath | None, NoModelEffect] = None
    """A node-local directory to cache shards in; for a URL, `$TMPDIR`. `$VARIABLES` are expanded on the node."""
    cache_gb: Annotated[PositiveFloat, NoModelEffect] = DEFAULT_CACHE_GB
    """The size limit of a node's cache of tars and high-resolution grids."""
    priors: Annotated[str | None, NoModelEffect] = None
    """The prior set. Default: the newest when the run starts. With `model.priors=0`, none is required."""
    without_classes: tuple[str, ...] = ()
    """Classes to exclude from training and validation. It requires a prior set that excludes them."""
    workers: Annotated[NonNegativeInt | None, NoModelEffect] = None
    """Loader processes for each rank. Default: 0 on a CPU; on a GPU, the rank's cores minus one, and at most 8."""
    mismatched_priors: NonNegativeInt = 0
    """Number of each sample's last priors that are replaced by random shapes of other classes."""
    max_corrupt: Annotated[NonNegativeInt, NoModelEffect] = 10
    """Number of corrupt images that one rank replaces before it stops the run."""


class BackboneConfig(BaseConfig):
    name: str = "vgg16.tv_in1k"
    """Any timm model that returns four feature maps."""
    pretrained: bool = True
    """False starts from random weights."""
    weights: Annotated[LocalPath | None, NoModelEffect] = None
    """A directory with the timm model's `model.safetensors`, used instead of the Hub."""
    image_size: Annotated[int, Field(ge=32)] = 224
    """Size of the network's square input, in pixels."""
    stages: tuple[int, ...] = (-4, -3, -2, -1)
    """The feature maps to use, shallow to deep, as timm's `out_indices`."""
    frozen: bool = False
    """True freezes the backbone's weights and normalization statistics."""


class FusionConfig(BaseConfig):
    kind: Literal["attention", "add", "concat", "mean", "max"] = "attention"
    """MM-Fusion, or one of the simpler forms that the paper compares it with."""
    tokens: PositiveInt = 8
    """Number of tokens that a feature is split into."""
    units: PositiveInt = 2
    """Number of attention units in a block."""
    heads: PositiveInt = 6
    """Number of attention heads."""
    head_width: PositiveInt = 32
    """Width of each head."""
    residual: Literal["bottom", "side"] = "bottom"
    """The residual of equation 6: f_b, or f_s as printed."""


class ModelConfig(BaseConfig):
    resolution: Resolution = 32
    """Resolution of the output grid."""
    crop: Annotated[float, Field(gt=0, le=1)] = 128 / 137
    """Size of the central crop that is the network's input, as a fraction of the view's size."""
    backbone: BackboneConfig = BackboneConfig()
    image_encoder: bool = True
    """False reconstructs from the priors alone."""
    skips: tuple[Annotated[int, Field(ge=1, le=4)], ...] = (1, 2, 3, 4)
    """The skips from image encoder to decoder; 1 is the shallowest."""
    projection: bool = False
    """True estimates the camera and projects skips 1 to 3 into the grid. It requires training views with cameras."""
    image_classes: bool = False
    """True gives the image feature a class head and makes L2D its cross-entropy: the paper's L2D(CE)."""
    features: PositiveInt = 1024
    """Dimension of the image's and each prior's feature vector."""
    priors: Annotated[int, Field(ge=0, le=MAX_PRIORS)] = 5
    """Number of retrieved shapes for each image; 0 omits the prior encoder."""
    prior_vote: Annotated[float, Field(ge=0, lt=1)] = 0
    """The priors' initial weight in the output, which a gate then learns for each region; 0 omits the gate."""
    prior_widths: FiveWidths = (32, 64, 128, 256, 512)
    """Channels of the prior encoder's five convolutions."""
    fusion: FusionConfig = FusionConfig()
    decoder_widths: FourWidths = (256, 128, 64, 32)
    """Decoder channels at 2^3, 4^3, 8^3 and 16^3."""
    refiner: bool = True
    """False makes the decoder's output the prediction."""
    refiner_width: PositiveInt = 32
    """Channels of the refiner's first level."""

    @model_validator(mode="after")
    def check_architecture(self) -> Self:
        if self.features % self.fusion.tokens:
            raise ValueError(f"fusion.tokens ({self.fusion.tokens}) must divide features ({self.features})")
        if not self.image_encoder and not self.priors:
            raise ValueError("image_encoder=false requires priors to be at least 1")
        if len(self.backbone.stages) != 4:
            raise ValueError(f"backbone.stages must name four feature maps, not {len(self.backbone.stages)}")
        return self

    @property
    def has_gate(self) -> bool:
        return bool(self.priors and self.prior_vote)

    @property
    def has_skips(self) -> bool:
        return self.image_encoder and bool(self.skips)

    @property
    def has_projected_skips(self) -> bool:
        """Whether any skip is projected. Skip 4 never is, because its resolution is too low."""
        return self.projection and self.has_skips and min(self.skips) < 4


class LossConfig(BaseConfig):
    l2d: NonNegativeFloat = 1
    """Weight of L2D, the contrastive loss on a batch's image features."""
    l3d: NonNegativeFloat = 1
    """Weight of L3D, the classification loss on the priors' features."""
    decoder: NonNegativeFloat = 1
    """Weight of the decoder's voxel loss."""
    refiner: NonNegativeFloat = 1
    """Weight of the refiner's voxel loss."""
    pose: NonNegativeFloat = 0.3
    """Weight of the camera pose loss, with `model.projection`."""
    dice: NonNegativeFloat = 0
    """Weight of a Dice term that is added to BCE in both voxel losses."""
    temperature: PositiveFloat | None = 0.2
    """Temperature of L2D on normalised features; null is equation 1 as printed."""


class AugmentConfig(BaseConfig):
    mirror: Fraction = 0.5
    """Probability that image and grid are mirrored together."""
    colour: Fraction = 0.2
    """Maximum change of brightness, contrast and saturation."""
    shuffle_channels: Fraction = 0
    """Probability that the colour channels are permuted."""
    background: Fraction = 1
    """Range of the background's colour: 1 is 225 to 255 in each channel, and 0 is the 240 of evaluation."""
    zoom: Annotated[float, Field(ge=0, lt=1)] = 0
    """Maximum relative change of the crop's size."""
    shift: Fraction = 0.03
    """Maximum translation of the crop, as a fraction of the view's size."""
    drop_fused: Fraction = 0
    """Fraction of each batch that is decoded from the skips only, without the fused feature. It requires skips."""
    stretch: Fraction = 0
    """Maximum log scale of each axis, applied to the target and the projected skips. It requires such skips."""

    @property
    def is_mirror_only(self) -> bool:
        """Whether mirroring is the only augmentation that changes the image."""
        return not (self.colour or self.shuffle_channels or self.background or self.zoom or self.shift)


class OptimConfig(BaseConfig):
    name: Literal["adam", "muon"] = "adam"
    """`muon` trains the matrices of the projection, decoder and refiner with Muon, and all other weights with Adam."""
    lr: PositiveFloat = 1e-5
    """Learning rate for one batch per step. If it is not set, a small dataset uses the small-dataset recipe."""
    lr_scaling: Literal["sqrt", "linear", "none"] = "sqrt"
    """How the learning rate scales with the batches per step (ranks x accumulation)."""
    backbone_lr_scale: PositiveFloat = 1
    """Multiplier of the backbone's learning rate."""
    weight_decay: NonNegativeFloat = 0
    """Decoupled weight decay; 0 is plain Adam."""
    schedule: Literal["halve", "cosine"] = "halve"
    """Halve the learning rate once, or decay it to 0 over `train.epochs`."""
    halve_after: NonNegativeInt = 150
    """Epochs before the learning rate is halved."""
    warmup_epochs: NonNegativeFloat = 0
    """Epochs over which the learning rate rises from 0."""
    clip_norm: PositiveFloat | None = None
    """Maximum L2 norm of a step's gradient, after it is averaged over the ranks. A larger one is scaled to it."""
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0
    """Decay per step of an EMA of the weights, such as 0.999. The EMA is validated and exported; 0 omits it."""


class TrainConfig(BaseConfig):
    epochs: PositiveInt = 250
    """Passes over the training shapes, with one view of each per pass."""
    max_steps: PositiveInt | None = None
    """Stop at this step if it comes first. It does not change the schedule."""
    batch_size: Annotated[int, Field(ge=2)] = 29
    """Samples in each forward pass of each rank."""
    accumulation: PositiveInt = 1
    """Batches whose gradients each rank accumulates for one step."""
    seed: Seed = 0
    """Seed of the initial weights, the sample order and the augmentation."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` selects it by device."""
    compile: Annotated[bool | None, NoModelEffect] = None
    """Use `torch.compile`. Default: on CUDA only."""
    cuda_graphs: Annotated[bool | None, NoModelEffect] = None
    """Replay the step as CUDA graphs. Default: on CUDA, unless the run has custom parts or losses."""
    profile_steps: Annotated[NonNegativeInt, NoModelEffect] = 0
    """Number of steps to record in a profiler trace, after the first ten of each start."""
    feature_cache_gb: Annotated[NonNegativeFloat, NoModelEffect] = 6
    """Memory limit, for each CPU rank, of the frozen backbone's feature maps that `DATA/features` lacks."""
    init_from: ModelPath | None = None
    """A run, a bundle or `hf://OWNER/NAME`, whose weights initialize this run."""
    trackers: Annotated[tuple[Tracker, ...], NoModelEffect] = ("tensorboard",)
    """Trackers that receive the metrics of `metrics.jsonl`: any of `tensorboard`, `wandb` and `mlflow`."""
    log_every_steps: Annotated[PositiveInt, NoModelEffect] = 10
    """Steps between training lines in `metrics.jsonl`."""
    validate_every_epochs: PositiveInt = 1
    """Epochs between validations. The last step is always validated."""
    validate_every_steps: PositiveInt | None = None
    """Steps between validations, instead of `train.validate_every_epochs`."""
    early_stop_validations: PositiveInt | None = None
    """End the run after this many consecutive validations without a higher val IoU."""
    validation_views: PositiveInt = 1
    """Views of each shape in a validation."""
    max_skipped: Annotated[PositiveInt, NoModelEffect] = 50
    """Number of consecutive non-finite steps that stop the run."""
    timeout_seconds: Annotated[PositiveFloat, NoModelEffect] = 1800
    """Timeout of a rank's wait for the other ranks."""


class CheckpointConfig(BaseConfig):
    every_minutes: PositiveFloat = 10
    """Time between checkpoints."""
    every_steps: PositiveInt | None = None
    """Also save at each multiple of this step."""
    keep: Annotated[int, Field(ge=2)] = 3
    """Number of checkpoints to keep."""


class RunConfig(BaseConfig):
    dir: WritablePath = Path("runs/res32")
    """The run's directory, or an `s3://` or `gs://` URL. If it holds a checkpoint, the run is resumed."""


class Config(BaseConfig):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    augment: AugmentConfig = AugmentConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: Annotated[CheckpointConfig, NoModelEffect] = CheckpointConfig()
    run: Annotated[RunConfig, NoModelEffect] = RunConfig()

    @model_validator(mode="after")
    def check_prior_counts(self) -> Self:
        if self.data.mismatched_priors > self.model.priors:
            raise ValueError(
                f"data.mismatched_priors ({self.data.mismatched_priors}) exceeds model.priors ({self.model.priors})"
            )
        return self

    @property
    def effective_augment(self) -> AugmentConfig:
        """`augment`, with the augmentations that this model does not support set to 0."""
        disabled = {}
        if self.augment.drop_fused and not self.model.has_skips:
            # The fused feature is the decoder's only input.
            disabled["drop_fused"] = 0
        if self.augment.stretch and not self.model.has_projected_skips:
            # The target would be stretched, and the inputs would not.
            disabled["stretch"] = 0
        return self.augment.model_copy(update=disabled)


def affects_model(key: str) -> bool:
    """Return whether the dotted `key` of `Config` can change the trained weights.

    It is false for the keys that only locate an input (`data.path`, `data.priors`, `model.backbone.weights`). A caller
    that needs the input's identity must compare that separately, for example by fingerprint.

    Raises KeyError if `Config` has no such key.
    """
    section: Any = Config
    for name in key.split("."):
        field = getattr(section, "model_fields", {})[name]
        if NoModelEffect in field.metadata:
            return False
        section = field.annotation
    return True


class EvalConfig(BaseConfig):
    """The evaluation protocol. The field docstrings are the help of `cpg3d evaluate`."""

    split: Split = "test"
    """The split to evaluate."""
    views: Annotated[PositiveInt | None, Option("N")] = None
    """Evaluate the first N views of each shape. Default: all."""
    together: Annotated[Annotated[int, Field(ge=1, le=MAX_PHOTOS_PER_OBJECT)] | None, Option("K")] = None
    """Make one prediction for each shape, from its first K views or photos."""
    classes: Annotated[tuple[str, ...] | None, Option("NAME")] = None
    """Evaluate only these classes."""
    masked: bool = False
    """Remove the backgrounds of Pix3D's images."""
    priors: Annotated[str | None, Option("NAME")] = None
    """Use the retriever and bank of this prior set of the dataset instead of the bundle's."""
    mismatched_priors: Annotated[NonNegativeInt, Option("K")] = 0
    """Replace K priors by random shapes of other classes, or by any others if the bank has one class."""
    resolution: Annotated[Resolution | None, Option("N")] = None
    """Score against grids of this higher resolution, upsampling the model's output."""
    baselines: bool = True
    """Also score the baselines. Default: enabled."""

    @model_validator(mode="after")
    def check_view_counts(self) -> Self:
        if self.views and self.together:
            raise ValueError("views and together are mutually exclusive, since each sets the number of views")
        return self
