"""The engine under DeepSpeed's ZeRO-1 and ZeRO-2. No other module imports DeepSpeed."""

import os
import warnings
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from torch import Tensor, nn

from cpg3d.errors import UserError
from cpg3d.training.engine import Engine, build_optimizer
from cpg3d.training.gradients import GradientPass
from cpg3d.training.reduction import GradientSource

BUCKET_SIZE = 10_000_000


class ZeroEngine(Engine):
    """DeepSpeed sees fp32 weights: its own mixed precision casts them, which breaks BatchNorm.

    Only the gradients are computed by a CUDA graph. DeepSpeed's update reads the gradient norm on the host.
    """

    @property
    def name(self) -> str:
        return f"ZeRO-{int(self.deepspeed_engine.zero_optimization_stage())}"

    def set_up_optimization(self) -> None:
        # The weights keep the default layout, which ZeRO's flat buffers need; activations are still channels-last.
        parameters = dict(self.model.named_parameters())
        source = GradientSource(parameters.values())
        aliases = dict(zip(parameters, source.aliases, strict=True))
        self.trainable_parameters = {name: alias for name, alias in aliases.items() if alias.requires_grad}
        self.adam_parameters = self.trainable_parameters
        self.optimizer = build_optimizer(self.adam_parameters, self.config, self.context.device)
        self.deepspeed_engine = self.initialize_deepspeed(source)
        # DeepSpeed has moved the aliases into its flat buffers.
        for name, parameter in parameters.items():
            parameter.data = aliases[name].data
        self.gradient_pass = GradientPass(self.objective, self.loss_scale)
        source.gradients = self.gradient_pass.gradients

    def initialize_deepspeed(self, module: GradientSource) -> Any:
        stage = int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2))
        if stage not in (1, 2):
            raise UserError(f"the launcher asks for ZeRO-{stage}; stages 1 and 2 are supported")
        if not torch.distributed.is_initialized():
            raise UserError("ZeRO needs `accelerate launch --config_file launchers/zero2.yaml`")
        # On CPUs DeepSpeed would compile a shared-memory collective, which takes a minute and a compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)
        deepspeed.utils.logger.setLevel("WARNING")
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
        # DeepSpeed works in a copy of the world group, and would make it with the backend's default timeout.
        deepspeed.utils.groups._WORLD_GROUP = torch.distributed.new_group(timeout=self.context.timeout)
        config = {
            "train_micro_batch_size_per_gpu": self.config.train.batch_size,
            "gradient_clipping": 0.0,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": BUCKET_SIZE,
                "allgather_bucket_size": BUCKET_SIZE,
                "overlap_comm": self.context.device.type == "cuda",
            },
        }
        engine = deepspeed.initialize(model=module, optimizer=self.optimizer, config=config)[0]
        if engine.world_size != self.context.world_size:
            raise UserError(f"DeepSpeed sees {engine.world_size} ranks in place of {self.context.world_size}")
        return engine

    def capture_update(self) -> None:
        """DeepSpeed's update cannot be captured."""

    def apply_gradients(self) -> None:
        """DeepSpeed skips the update if the gradient norm over all ranks is not finite."""
        if max_norm := self.config.optim.clip_norm:
            # DeepSpeed does not know of the loss scale, by which the gradients are still multiplied.
            self.deepspeed_engine.optimizer.clip_grad = max_norm * float(self.loss_scale)
        self.deepspeed_engine.backward(self.deepspeed_engine())
        self.deepspeed_engine.step()
        self.is_skipped.fill_(self.deepspeed_engine.optimizer.overflow)
        self.finish_step()

    def get_moment(self, parameter: nn.Parameter, key: str) -> Tensor:
        self.deepspeed_engine.optimizer._lazy_init_hp_params_optimizer_state()
        return safe_get_full_optimizer_state(parameter, key).cpu()

    def set_moment(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        # DeepSpeed links parameters to Adam's state only after a first step, unless it is told to.
        self.deepspeed_engine.optimizer._lazy_init_hp_params_optimizer_state()
        safe_set_full_optimizer_state(parameter, value, key)
