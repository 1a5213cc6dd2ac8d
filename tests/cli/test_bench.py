"""`cpg3d bench`."""

import json
from collections import Counter

import pytest
from support import BIN_DIRECTORY, TOY_CONFIG, start_process, wait_for_process
from torch.nn.modules.module import register_module_forward_hook

from cpg3d.config.loading import load_config
from cpg3d.models.backbone import Backbone
from cpg3d.models.cpg3d import CPG3D
from cpg3d.performance.steps import Baseline, measure_baseline_step, measure_engine_step


@pytest.mark.slow
def test_bench_times_every_part_with_no_data_and_no_download(tmp_path):
    result_path = tmp_path / "result.json"
    options = "--presets", TOY_CONFIG, "--seconds", 0, "--repeats", 1, "--json", result_path
    process = start_process([BIN_DIRECTORY / "cpg3d", "bench", *options], HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "empty")
    output = wait_for_process(process)
    result = json.loads(result_path.read_text())
    steps = result["steps"][str(TOY_CONFIG)]
    assert {"cpg3d", "plain fp32", "tuned eager"} <= set(steps)
    assert all(value > 0 for row in steps.values() for value in row.values())
    assert 0 < result["loader"]["together"][str(TOY_CONFIG)]["data_wait"] < 1
    assert len(result["inference"]) == 4
    assert f"{steps['cpg3d']['samples_per_s']:,.1f}" in output


class CallCountingTimer:
    """A Timer that returns the number of forward passes of each module class, in place of a duration."""

    def measure_median(self, function):
        call_counts = Counter()
        with register_module_forward_hook(lambda module, inputs, output: call_counts.update([type(module)])):
            function()
        return call_counts


@pytest.mark.parametrize(
    ("measure_step", "variant"),
    [(measure_engine_step, "fp32"), (measure_baseline_step, Baseline("fp32", is_tuned=True))],
)
def test_a_step_is_measured_with_and_without_its_frozen_backbone(measure_step, variant):
    overrides = ["model.backbone.frozen=true", "augment.drop_fused=0.5", "model.prior_vote=0.3", "train.batch_size=4"]
    measurement = measure_step(load_config(str(TOY_CONFIG), overrides), variant, CallCountingTimer())
    assert measurement.seconds[CPG3D] == 1
    assert measurement.seconds[Backbone] == 1
    assert measurement.seconds_without_backbone[CPG3D] == 1
    assert measurement.seconds_without_backbone[Backbone] == 0
