"""A later start in a run directory: changed settings, missing or damaged files, and the user's own files."""

import re
import shutil

import pytest
from support import (
    TOY_CONFIG,
    build_asymmetric_mesh,
    flip_byte,
    read_directory,
    run_command,
    train_in_process,
)

import cpg3d
from cpg3d.config.loading import load_config
from cpg3d.training.metric_logger import read_metrics

COSINE_OVERRIDES = ["optim.schedule=cosine", "train.epochs=1", "optim.warmup_epochs=0.1"]


@pytest.fixture
def run(build_once, data, tmp_path):
    """A copy of a run with COSINE_OVERRIDES and `train.max_steps=3`."""
    source = build_once("cosine-run", lambda path: train_in_process(data, path, *COSINE_OVERRIDES, "train.max_steps=3"))
    return shutil.copytree(source, tmp_path / "run")


@pytest.mark.parametrize(
    ("max_steps", "override"),
    [
        (3, "optim.lr=0.5"),
        (3, "train.epochs=2"),
        (3, "augment.mirror=0"),
        (2, "train.max_steps=2"),
        (4, "optim.warmup_epochs=0.2"),
        (4, "optim.halve_after=0"),
        (4, "train.init_from=other"),
        (4, "loss.pose=2"),
    ],
)
def test_a_change_that_would_not_take_effect_is_refused_by_name(max_steps, override, run, data):
    original_files = read_directory(run)
    key, _ = override.split("=")
    with pytest.raises(SystemExit, match=f"would not take effect: {key} was"):
        train_in_process(data, run, *COSINE_OVERRIDES, f"train.max_steps={max_steps}", override)
    assert read_directory(run) == original_files


def test_a_change_that_takes_effect_is_announced_with_the_new_rate(run, data, capsys):
    train_in_process(data, run, *COSINE_OVERRIDES, "train.max_steps=4", "train.epochs=3", "data.workers=0")
    pattern = r"changed from here on: (.*); the learning rate moves from (\S+) to (\S+)"
    changes, previous_rate, announced_rate = re.search(pattern, capsys.readouterr().out).groups()
    assert changes == "train.epochs was 1, now 3; train.max_steps was 3, now 4"
    logged_rates = [line["learning_rate"] for line in read_metrics(run) if "learning_rate" in line]
    assert float(previous_rate) < float(announced_rate)
    assert float(announced_rate) == pytest.approx(logged_rates[-1], rel=0.01)


def test_the_users_config_in_the_run_directory_is_not_overwritten(data, tmp_path):
    user_config = tmp_path / "config.yaml"
    user_config.write_text(TOY_CONFIG.read_text())

    def train_with_config(config_path, max_steps):
        overrides = [f"data.path={data}", f"run.dir={tmp_path}", f"train.max_steps={max_steps}"]
        run_command("train", "--config", config_path, *overrides)

    train_with_config(user_config, max_steps=1)
    train_with_config(user_config, max_steps=2)
    train_with_config(tmp_path / "config-2.yaml", max_steps=3)
    assert user_config.read_text() == TOY_CONFIG.read_text()
    assert load_config(str(tmp_path / "config-2.yaml")).train.max_steps == 2
    assert load_config(str(tmp_path / "config-3.yaml")).train.max_steps == 3


def test_another_programs_metrics_file_is_not_overwritten(data, tmp_path):
    path = tmp_path / "metrics.jsonl"
    original_text = '{"step": 5, "accuracy": 1}\n'
    path.write_text(original_text)
    with pytest.raises(SystemExit, match=r"metrics\.jsonl is not from a cpg3d run"):
        train_in_process(data, tmp_path, "train.max_steps=1")
    assert path.read_text() == original_text


@pytest.mark.parametrize("file_stem", ["model", "retriever"])
@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_missing_or_damaged_bundle_file_is_restored(file_stem, fault, run, data):
    original_files = read_directory(run / "model")
    path = run / f"model/{file_stem}.safetensors"
    if fault == "damaged":
        flip_byte(path, 50_000)
    else:
        path.unlink()
    train_in_process(data, run, *COSINE_OVERRIDES, "train.max_steps=3")
    if fault == "damaged":
        path.with_suffix(".damaged").unlink()
    assert read_directory(run / "model") == original_files


def test_a_new_run_inherits_added_shapes_or_warns_that_it_cannot(run, data, data_with_two_prior_sets, tmp_path, capsys):
    build_asymmetric_mesh().export(tmp_path / "new.stl")
    run_command("bank", "add", run, tmp_path / "new.stl")
    train_in_process(data, run, *COSINE_OVERRIDES, "train.max_steps=4")
    assert cpg3d.load(run).predictor.bank_ids[-1] == "new"

    train_in_process(data, tmp_path / "same-retriever", f"train.init_from={run}", "train.max_steps=1")
    assert cpg3d.load(tmp_path / "same-retriever").predictor.bank_ids[-1] == "new"

    train_in_process(
        data_with_two_prior_sets, tmp_path / "other-retriever", f"train.init_from={run}", "train.max_steps=1"
    )
    assert re.search("lacks 1 shapes of the bank of .*, such as new", capsys.readouterr().out)


def test_a_better_model_of_an_earlier_start_is_kept_and_reported(trained, data, tmp_path, capsys):
    shutil.copytree(trained / "model", tmp_path / "model")
    train_in_process(data, tmp_path, "train.max_steps=1")
    assert capsys.readouterr().out.endswith(" of an earlier start\n")
    assert read_directory(tmp_path / "model") == read_directory(trained / "model")
