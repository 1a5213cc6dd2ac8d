"""One training step, in one process or under DDP, without host synchronization."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cpg3d.config.schema import Config
from cpg3d.data.dataset import Batch
from cpg3d.models.cpg3d import CPG3D
from cpg3d.models.losses import LossTerm
from cpg3d.runtime.distributed import DistributedContext, emit_rank_warning
from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.processes import enable_heap_retention
from cpg3d.training.compiler import compile_module, should_compile
from cpg3d.training.cuda_graphs import CaptureError, TensorGroups, capture_graph, preserve_state
from cpg3d.training.gradients import GradientPass, copy_tensors
from cpg3d.training.muon import Muon, select_muon_parameters
from cpg3d.training.objective import ModelWithLoss
from cpg3d.training.reduction import DdpReducer
from cpg3d.training.weight_average import WeightAverage

logger = get_logger(__name__)

MOMENTS = ("exp_avg", "exp_avg_sq")
INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 2000
VERIFICATION_LOSS_SCALE = 2.0**7
"""Small enough that fp16 gradients stay finite while the graphs are verified."""
VERIFICATION_LEARNING_RATE = 1e-2
MIN_HEAP_RETENTION_RESOLUTION = 128
"""At lower resolutions, `enable_heap_retention` does not make a CPU step faster."""


class Engine:
    """A step computes gradients, averages them over the ranks, and updates the weights.

    On a GPU, the first and the last phase are each replayed as a CUDA graph, so all state is updated in place. The
    weights stay fp32 in every precision. A non-finite step changes neither them nor any BatchNorm statistic.
    """

    def __init__(
        self, model: CPG3D, config: Config, context: DistributedContext, precision: str, terms: Sequence[LossTerm] = ()
    ) -> None:
        device = context.device
        self.model = model.to(device)
        self.config = config
        self.context = context
        self.precision = precision
        if device.type == "cpu" and config.model.resolution >= MIN_HEAP_RETENTION_RESOLUTION:
            enable_heap_retention()
        self.objective = ModelWithLoss(model, config, precision, terms)
        if should_compile(config, device):
            compile_module(self.objective, context)

        # Not GradScaler, which cannot drive the step that DeepSpeed takes, and skips non-finite steps only in fp16.
        self.loss_scale = torch.tensor(INITIAL_LOSS_SCALE if precision == "fp16" else 1.0, device=device)
        self.growth_tracker = torch.zeros((), dtype=torch.int64, device=device)
        """The number of consecutive finite steps or, when negative, of consecutive skipped ones."""
        self.is_skipped = torch.zeros((), dtype=torch.bool, device=device)
        named_statistics = {
            name: buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))
        }
        # The first entry is for a model without BatchNorm, since torch.cat takes no empty list.
        self.statistics = [torch.zeros(1, device=device), *named_statistics.values()]
        self.previous_statistics = torch.cat(self.statistics)

        self.muon: Muon | None = None
        self.set_up_optimization()
        if precision == "fp16":
            self.optimizer.grad_scale = self.loss_scale  # type: ignore[attr-defined]
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                moments = {key: torch.zeros_like(parameter) for key in MOMENTS}
                self.optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}

        self.weight_average: WeightAverage | None = None
        if config.optim.ema_decay:
            self.weight_average = WeightAverage(self.trainable_parameters | named_statistics, config.optim.ema_decay)

        self.should_capture = should_capture(config, device, has_caller_code=bool(model.parts or terms))
        self.replays: dict[str, Callable[[], None]] = {}
        """The captured functions, by name."""

    @property
    def name(self) -> str:
        return "DDP" if self.context.world_size > 1 else "single process"

    def set_up_optimization(self) -> None:
        self.model.to_channels_last()
        self.trainable_parameters = {
            name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad
        }
        muon_parameters = select_muon_parameters(self.model) if self.config.optim.name == "muon" else {}
        if muon_parameters:
            self.muon = Muon(muon_parameters, self.config.optim.weight_decay)
        self.adam_parameters = {
            name: parameter for name, parameter in self.trainable_parameters.items() if name not in muon_parameters
        }
        self.optimizer = build_optimizer(self.adam_parameters, self.config, self.context.device)
        self.gradient_pass = GradientPass(self.objective, self.loss_scale)
        for parameter, gradient in zip(self.trainable_parameters.values(), self.gradient_pass.gradients, strict=True):
            parameter.grad = gradient
        self.reducer = None
        if self.context.world_size > 1:
            self.reducer = DdpReducer(self.model.parameters(), self.gradient_pass.gradients)

    def step(self, batches: Sequence[Batch], learning_rate: float) -> tuple[Tensor, Tensor]:
        """Return this rank's mean losses, and whether all ranks skipped the update."""
        is_first_step = not self.gradient_pass.batches
        self.gradient_pass.set_batches(batches)
        if is_first_step and self.should_capture:
            with preserve_state([self.loss_scale]):
                self.loss_scale.clamp_(max=VERIFICATION_LOSS_SCALE)
                self.capture_gradients()
                self.capture_update()
        self.set_learning_rate(learning_rate)
        self.replays.get("gradients", self.compute_gradients)()
        self.apply_gradients()
        return self.gradient_pass.losses.clone(), self.is_skipped.clone()

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"].fill_(learning_rate * group["lr_scale"])
        if self.muon:
            self.muon.learning_rate.fill_(learning_rate)

    def compute_gradients(self) -> None:
        torch.cat(self.statistics, out=self.previous_statistics)
        self.gradient_pass.run()

    def apply_gradients(self) -> None:
        if self.reducer:
            self.reducer.average_gradients()
        self.replays.get("update", self.update_weights)()

    def update_weights(self) -> None:
        torch.logical_not(self.gradient_pass.flat_gradient.sum().isfinite(), out=self.is_skipped)
        if max_norm := self.config.optim.clip_norm:
            norm = nn.utils.get_total_norm(self.gradient_pass.gradients) / self.loss_scale
            nn.utils.clip_grads_with_norm_(self.trainable_parameters.values(), max_norm, norm)
        # Fused Adam reads `found_inf` and `grad_scale` on the device, as it does under GradScaler.
        self.optimizer.found_inf = self.is_skipped.float()  # type: ignore[attr-defined]
        self.optimizer.step()
        if self.muon:
            self.muon.step(self.loss_scale, self.is_skipped)
        self.finish_step()

    def finish_step(self) -> None:
        """Restore the BatchNorm statistics if the step was skipped, update the EMA, and adjust the loss scale."""
        is_skipped = self.is_skipped
        tracker = self.growth_tracker
        self.set_statistics(torch.where(is_skipped, self.previous_statistics, torch.cat(self.statistics)))
        if self.weight_average:
            self.weight_average.update_average(is_skipped)
        tracker.copy_(torch.where(is_skipped, tracker.clamp(max=0) - 1, tracker.clamp(min=0) + 1))
        if self.precision == "fp16":
            grown_scale = torch.where(tracker % LOSS_SCALE_GROWTH_INTERVAL == 0, self.loss_scale * 2, self.loss_scale)
            self.loss_scale.copy_(torch.where(is_skipped, self.loss_scale / 2, grown_scale).clamp(min=1))

    def capture_gradients(self) -> None:
        gradient_pass = self.gradient_pass
        outputs = {
            "losses": [gradient_pass.losses],
            "gradients": gradient_pass.gradients,
            "buffers": list(self.model.buffers()),
            "saved statistics": [self.previous_statistics],
        }
        inputs = [field for batch in gradient_pass.batches for field in batch]
        perturb_inputs = partial(invert_batches, gradient_pass.batches)
        self.try_capture("gradients", self.compute_gradients, outputs, inputs, perturb_inputs)

    def capture_update(self) -> None:
        flat_gradient = self.gradient_pass.flat_gradient

        def perturb_inputs() -> None:
            flat_gradient.normal_()
            self.set_learning_rate(VERIFICATION_LEARNING_RATE)

        states = self.optimizer.state.values()
        outputs = {
            "weights": list(self.trainable_parameters.values()),
            "moments": [state[key] for state in states for key in MOMENTS],
            "counters": [self.is_skipped, self.growth_tracker, self.loss_scale, *(state["step"] for state in states)],
            "statistics": self.statistics,
            "unscaled gradients": [flat_gradient],
        }
        if self.weight_average:
            outputs["averaged weights"] = [self.weight_average.flat_average]
            outputs["counters"].append(self.weight_average.update_count)
        learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        if self.muon:
            outputs["momentums"] = [self.muon.flat_momentum]
            learning_rates.append(self.muon.learning_rate)
        self.try_capture("update", self.update_weights, outputs, learning_rates, perturb_inputs)

    def try_capture(
        self,
        name: str,
        function: Callable[[], None],
        outputs: TensorGroups,
        inputs: Sequence[Tensor],
        perturb_inputs: Callable[[], None],
    ) -> None:
        """Add `function` to `replays`, or warn with the cause of the failure. No graph holds a collective."""
        try:
            self.replays[name] = capture_graph(function, outputs, inputs, perturb_inputs)
        except CaptureError as error:
            emit_rank_warning(f"rank {self.context.rank} computes the {name} without a CUDA graph: {error}")

    def use_averaged_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model has the EMA of its weights, if the run keeps one."""
        return self.weight_average.swap_tensors() if self.weight_average else nullcontext()

    def set_statistics(self, flat: Tensor) -> None:
        copy_tensors(self.statistics, flat.split([len(buffer) for buffer in self.statistics]))

    def broadcast_statistics(self) -> None:
        """Give every rank the BatchNorm statistics of rank 0, which are those that get saved."""
        if self.context.world_size > 1:
            flat = torch.cat(self.statistics)
            dist.broadcast(flat, src=0)
            self.set_statistics(flat)

    def get_moment(self, parameter: nn.Parameter, key: str) -> Tensor:
        return self.optimizer.state[parameter][key]

    def set_moment(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.get_moment(parameter, key).copy_(value)

    def state_dict(self) -> dict[str, Tensor]:
        """Return all state but the model, in a form that fits any engine and world size. Every rank must call this."""
        moments = {
            f"{key}.{name}": self.get_moment(parameter, key)
            for name, parameter in self.adam_parameters.items()
            for key in MOMENTS
        }
        update_count = torch.stack([state["step"] for state in self.optimizer.state.values()]).max()
        state_dict = moments | {"updates": update_count, "scale": self.loss_scale, "streak": self.growth_tracker}
        if self.muon:
            state_dict |= self.muon.state_dict()
        if self.weight_average:
            state_dict |= self.weight_average.state_dict()
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        for name, parameter in self.adam_parameters.items():
            for key in MOMENTS:
                self.set_moment(parameter, key, state_dict[f"{key}.{name}"].to(self.context.device))
        for state in self.optimizer.state.values():
            state["step"].copy_(state_dict["updates"])
        self.growth_tracker.copy_(state_dict["streak"].clamp(min=0))
        if self.precision == "fp16" and state_dict["scale"] > 1:
            self.loss_scale.copy_(state_dict["scale"])
        if self.muon:
            self.muon.load_state_dict(state_dict)
        if self.weight_average:
            self.weight_average.load_state_dict(state_dict)


def invert_batches(batches: Sequence[Batch]) -> None:
    """Invert the images and targets in place, so that a graph is verified on other inputs than it was captured on."""
    for batch in batches:
        batch.images.bitwise_not_()
        batch.targets.bitwise_not_()


def should_capture(config: Config, device: torch.device, has_caller_code: bool) -> bool:
    """A replay runs no Python, so it would silently freeze a caller's host-side state, such as a weight schedule."""
    if device.type != "cuda":
        return False
    if config.train.cuda_graphs is None and has_caller_code:
        logger.info(
            "your own parts and losses run without CUDA graphs; if they keep no state outside tensors, "
            "train.cuda_graphs=true is faster"
        )
        return False
    return config.train.cuda_graphs is not False


def build_optimizer(parameters: dict[str, nn.Parameter], config: Config, device: torch.device) -> torch.optim.AdamW:
    """Biases and normalisation gains do not decay. Each group's `lr` is a tensor, which a graph reads at replay."""
    grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        lr_scale = config.optim.backbone_lr_scale if ".backbone." in name else 1
        weight_decay = config.optim.weight_decay if parameter.ndim > 1 else 0
        grouped.setdefault((lr_scale, weight_decay), []).append(parameter)
    groups = [
        {"params": group, "lr": torch.zeros((), device=device), "lr_scale": lr_scale, "weight_decay": weight_decay}
        for (lr_scale, weight_decay), group in grouped.items()
    ]
    optimizer = torch.optim.AdamW(groups, fused=True, capturable=device.type == "cuda")
    # The warm-up before a capture would trigger torch's warning about an uncaptured step.
    optimizer._warned_capturable_if_run_uncaptured = True
    return optimizer
