"""The settings that a small dataset gets instead of the paper's."""

import pytest
import yaml
from support import TOY_CONFIG, assert_same_state, load_last_checkpoint, run_command

from cpg3d.config.loading import load_config
from cpg3d.training.recipe import SMALL_DATASET_RECIPE, choose_recipe_overrides


@pytest.mark.parametrize("preset", ["res32", "res64", "res128"])
def test_shapenet_keeps_the_papers_recipe_and_a_small_dataset_does_not(preset):
    config = load_config(preset)
    assert config.optim.lr == 1e-5
    for shapenet_shape_count in (4746, 30642):
        assert choose_recipe_overrides(config, shapenet_shape_count) == {}
    assert choose_recipe_overrides(config, 1300) == SMALL_DATASET_RECIPE


def test_the_users_settings_are_kept():
    assert choose_recipe_overrides(load_config("res32", ["optim.lr=1e-5"]), 300) == {}
    assert choose_recipe_overrides(load_config("res32", ["train.init_from=run"]), 300) == {}
    assert choose_recipe_overrides(load_config("fast"), 300) == {}
    overrides = choose_recipe_overrides(load_config("res32", ["loss.dice=0"]), 300)
    assert SMALL_DATASET_RECIPE.keys() - overrides.keys() == {"loss.dice"}


@pytest.mark.slow
def test_a_run_keeps_the_recipe_that_it_started_with(data, tmp_path, capsys):
    config_path = tmp_path / "default_rate.yaml"
    config_path.write_text(yaml.safe_dump(yaml.safe_load(TOY_CONFIG.read_text()) | {"optim": {}}))

    def train_until(name, step, *overrides):
        run_overrides = [f"data.path={data}", f"run.dir={tmp_path / name}", f"train.max_steps={step}"]
        run_command("train", "--config", config_path, *run_overrides, *overrides)
        return load_last_checkpoint(tmp_path / name)

    uninterrupted = train_until("uninterrupted", 2)
    assert "small dataset, so optim.lr=0.002 " in capsys.readouterr().out
    assert uninterrupted.record.config["optim"]["schedule"] == "cosine"
    train_until("resumed", 1)
    assert_same_state(train_until("resumed", 2), uninterrupted)
    train_until("paper", 1, "optim.lr=1e-5")
    assert train_until("paper", 2).record.config["optim"]["lr"] == 1e-5
