"""The step in one process: precision, the conditions of graph capture, and non-finite steps."""

import weakref
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import FAST_OVERRIDES, build_engine
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cpg3d.config.loading import load_config
from cpg3d.data.loader import BatchLoader
from cpg3d.models.cpg3d import CPG3D
from cpg3d.performance.steps import generate_random_batch
from cpg3d.runtime.devices import DTYPES, get_native_precision
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.cuda_graphs import CaptureError, preserve_state, verify_replay
from cpg3d.training.objective import ModelWithLoss
from cpg3d.training.schedule import compute_learning_rate
from cpg3d.training.validation import Validator

SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "lift_fresh"}
"""On a GPU, each reads a value back or copies one from the host."""


def record_output_dtype(dtypes, module, inputs, prediction):
    dtypes.add(prediction.coarse.dtype)


def test_bf16_and_fp16_track_fp32_with_losses_in_fp32(data):
    curves = {}
    for precision, dtype in DTYPES.items():
        engine, batches = build_engine(data, precision, 12, "train.batch_size=8")
        output_dtypes = set()
        engine.model.register_forward_hook(partial(record_output_dtype, output_dtypes))
        # From 2^16 the first steps overflow and are skipped, which would shift the curve.
        engine.loss_scale.clamp_(max=1024)
        losses = torch.stack([engine.step([batch], 1e-3)[0] for batch in batches])
        assert output_dtypes == {dtype}
        assert losses.dtype == torch.float32
        assert {parameter.dtype for parameter in engine.model.parameters()} == {torch.float32}
        curves[precision] = losses[:, 0].cpu().numpy()
    assert curves["fp32"][-3:].mean() < curves["fp32"][0] - 0.3
    for precision in ("bf16", "fp16"):
        np.testing.assert_allclose(curves[precision], curves["fp32"], rtol=0.02)


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_precision_follows_the_gpu(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert get_native_precision(torch.device("cuda")) == expected


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp32")])
def test_precision_follows_the_cpu(has_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert get_native_precision(torch.device("cpu")) == expected


@pytest.mark.parametrize(("precision", "scale_before", "scale_after"), [("fp32", 1, 1), ("fp16", 1024, 512)])
def test_a_step_that_is_not_finite_changes_nothing(precision, scale_before, scale_after, data):
    engine, (finite_batch, nan_batch) = build_engine(data, precision, 2, "train.batch_size=4")
    nan_batch.random_values[0] = torch.nan
    engine.loss_scale.clamp_(max=1024)

    def copy_state():
        tensors = engine.model.state_dict() | engine.state_dict()
        counters = ("num_batches_tracked", "scale", "streak")
        return {name: tensor.clone() for name, tensor in tensors.items() if not name.endswith(counters)}

    _, is_skipped = engine.step([finite_batch], 1e-2)
    assert not is_skipped
    assert engine.loss_scale == scale_before
    state_before = copy_state()

    _, is_skipped = engine.step([nan_batch], 1e-2)
    assert is_skipped
    assert engine.loss_scale == scale_after
    torch.testing.assert_close(copy_state(), state_before, rtol=0, atol=0)

    _, is_skipped = engine.step([finite_batch], 1e-2)
    assert not is_skipped
    assert engine.state_dict()["updates"] == state_before["updates"] + 1


class OperatorRecorder(TorchDispatchMode):
    """Records the operators, and the address of each tensor that they use but did not create."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.external_addresses = []
        self.created = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__.split(".")[0])
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().data_ptr() not in self.created:
                self.external_addresses.append(tensor.data_ptr())
        result = operator(*args, **kwargs or {})
        if all(output.alias_info is None for output in operator._schema.returns):
            tensors = [tensor for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)]
            self.created |= {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        return result


@pytest.mark.parametrize(
    ("precision", "overrides"), [("bf16", FAST_OVERRIDES), ("fp16", ("optim.clip_norm=1", "optim.ema_decay=0.9"))]
)
def test_the_step_and_validation_meet_the_conditions_of_graph_capture(precision, overrides, data):
    """A replay repeats the same operators on the same addresses, so each step must do that when it is not captured."""
    engine, batches = build_engine(data, precision, 3, "train.batch_size=4", *overrides)
    engine.step(batches[:1], 1e-3)
    recorders = []
    for batch, learning_rate in zip(batches[1:], (1e-3, 2e-3), strict=True):
        engine.gradient_pass.set_batches([batch])
        engine.set_learning_rate(learning_rate)
        with OperatorRecorder() as recorder:
            engine.compute_gradients()
            engine.update_weights()
        recorders.append(recorder)
    first, second = recorders
    assert "_fused_adamw_" in first.names
    assert not set(first.names) & SYNCHRONIZING_OPERATORS
    assert first.names == second.names
    assert first.external_addresses == second.external_addresses
    learning_rates = [group["lr"] for group in engine.optimizer.param_groups]
    assert {tensor.data_ptr() for tensor in [engine.loss_scale, *learning_rates]} <= set(first.external_addresses)


def test_validation_scores_a_batch_without_reading_a_value_back(data):
    engine, _ = build_engine(data, "fp32", 0, "model.prior_vote=0.3", "train.batch_size=5")
    validator = Validator(engine, BatchLoader(DatasetReader(data), engine.config, engine.context.device))
    ious = validator.compute_ious(validator.views[:7])
    torch.testing.assert_close(ious[3:], validator.compute_ious(validator.views[3:7]), rtol=0, atol=1e-3)
    with validator.use_eval_mode(), OperatorRecorder() as recorder:
        validator.score_batch()
    assert "convolution" in recorder.names
    assert not set(recorder.names) & SYNCHRONIZING_OPERATORS


def test_weights_that_are_cast_together_give_the_gradients_of_autocast(data):
    engine, batches = build_engine(data, "bf16", 1, "train.batch_size=4", *FAST_OVERRIDES)
    reference = ModelWithLoss(deepcopy(engine.model), engine.config, "bf16")
    reference.zero_grad()
    with OperatorRecorder() as autocast_recorder:
        reference(batches[0])[0].backward()
    engine.gradient_pass.set_batches(batches)
    with OperatorRecorder() as recorder:
        engine.compute_gradients()
    torch.testing.assert_close(engine.gradient_pass.gradients, [parameter.grad for parameter in reference.parameters()])
    assert recorder.names.count("_to_copy") < autocast_recorder.names.count("_to_copy") / 2


def test_a_replay_that_ignores_its_input_is_detected_and_the_state_is_restored():
    output = torch.ones(3)
    scale = torch.tensor(2.0)
    random_state = torch.get_rng_state()

    def check_replay(replay):
        with preserve_state([output]) as restore_state:
            verify_replay(lambda: output.add_(scale * torch.rand(3)), replay, {"sums": [output]}, restore_state)

    check_replay(lambda: output.add_(2 * torch.rand(3)))
    scale.fill_(3)
    with pytest.raises(CaptureError, match="the replayed sums have an error"):
        check_replay(lambda: output.add_(2 * torch.rand(3)))
    assert output.tolist() == [1, 1, 1]
    assert torch.get_rng_state().equal(random_state)


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
def test_under_ddp_the_objective_compiles_as_one_graph_once_with_the_same_gradients(data, process_group, recwarn):
    context = SimpleNamespace(device=torch.device("cpu"), world_size=2)
    overrides = "train.batch_size=4", "model.priors=1", *FAST_OVERRIDES
    engine, batches = build_engine(data, "fp32", 2, *overrides, context=context)
    reference = ModelWithLoss(deepcopy(engine.model), engine.config, "fp32")
    counter = CompileCounterWithBackend("aot_eager")
    engine.objective.compile(backend=counter, fullgraph=True, dynamic=False)
    for batch in batches:
        engine.step([batch], learning_rate=0)
    assert engine.reducer
    assert counter.frame_count == 1
    assert not [warning for warning in recwarn if "strides" in str(warning.message)]
    reference.zero_grad()
    reference(batches[-1])[0].backward()
    for parameter, gradient in zip(reference.parameters(), engine.gradient_pass.gradients, strict=True):
        assert (gradient - parameter.grad).norm() < 5e-3 * parameter.grad.norm() + 1e-4


class MemoryTracker(TorchDispatchMode):
    """Records the peak total size of the live storages that operators return."""

    def __init__(self):
        super().__init__()
        self.live_bytes = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        storages = [tensor.untyped_storage() for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)]
        for storage in storages:
            if id(storage) not in self.live_bytes:
                self.live_bytes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live_bytes.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self.live_bytes.values()))
        return result


def test_res128_at_batch_29_is_counted_at_under_11_gb(monkeypatch):
    """It counts the tensors of a bf16 step on the GPU's code paths, and Adam's state, but not cuDNN's workspace."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    config = load_config("res128")
    model = CPG3D(config.model, 13, pretrained=False).to_channels_last()
    with FakeTensorMode(allow_non_fake_inputs=True), MemoryTracker() as tracker:
        ModelWithLoss(model, config, "bf16")(generate_random_batch(config))[0].backward()
    weight_and_moment_bytes = 3 * sum(parameter.nbytes for parameter in model.parameters())
    total_gb = (tracker.peak_bytes + weight_and_moment_bytes) / 1e9
    print(f"counted {total_gb:.2f} GB")
    first_vgg_block_gb = 2 * 29 * 64 * 224**2 * torch.bfloat16.itemsize / 1e9
    assert first_vgg_block_gb < total_gb < 11


def test_the_learning_rate_halves_after_epoch_150_and_follows_the_ranks():
    paper = load_config("res32")
    assert [compute_learning_rate(paper, 1, epoch, epoch + 0.01) for epoch in (0, 149.9, 150)] == [1e-5, 1e-5, 5e-6]
    assert compute_learning_rate(paper, 4, 0, 1) == 2e-5
    cosine = load_config("res32", ["optim.schedule=cosine", "optim.warmup_epochs=2", "optim.lr_scaling=linear"])
    assert [compute_learning_rate(cosine, 4, epoch, epoch + 1) for epoch in (0, 125)] == pytest.approx([2e-5, 2e-5])
