import re
from pathlib import Path

import pytest
import yaml
from support import ROOT, run_command

from cpg3d.config.loading import load_config, load_recipe
from cpg3d.config.schema import Config, affects_model
from cpg3d.errors import UserError
from docs import key_table


@pytest.fixture
def config_file(tmp_path):
    return tmp_path / "config.yaml"


def test_overrides_take_precedence_over_the_file_and_the_file_over_defaults(config_file):
    config_file.write_text("optim: {lr: 1e-3}\ntrain: {epochs: 7}")
    config = load_config(str(config_file), ["train.epochs=9", "run.dir=2024", "model.skips=[1, 3]"])
    assert config.optim.lr == 1e-3
    assert config.train.epochs == 9
    assert config.train.batch_size == 29
    assert str(config.run.dir) == "2024"
    assert config.model.skips == (1, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_step=3", "the nearest is train.max_steps"),
        ("trian.epochs=3", "unknown key trian.epochs; the nearest is train.epochs"),
        ("train.lr_scaling=none", "the nearest is optim.lr_scaling"),
        ("loss.lo=0", "loss.lo was renamed to loss.decoder"),
        ("loss.lr=1e-4", "loss.lr was renamed to loss.refiner; the learning rate is optim.lr"),
        ("model.resolution=48", "model.resolution: must be 32, 64 or 128"),
        ("train.epochs=many", "train.epochs: Input should be a valid integer"),
        ("train.max_steps=1.5e0", "valid integer"),
        ("optim.lr=nan", "optim.lr"),
        ("model.fusion.tokens=7", "must divide"),
        ("train.epochs", "key=value"),
    ],
)
def test_an_invalid_override_is_rejected_before_the_run_is_created(override, message, tmp_path):
    with pytest.raises(SystemExit, match=re.escape(message)):
        run_command("train", "--config", "demo", f"run.dir={tmp_path / 'run'}", override)
    assert not (tmp_path / "run").exists()


def test_renamed_keys_in_a_hand_written_file_are_rejected_with_their_new_names(config_file):
    config_file.write_text("loss: {lo: 0.5, lr: 2}")
    with pytest.raises(UserError, match=r"(?s)renamed to loss\.decoder.*renamed to loss\.refiner"):
        load_config(str(config_file))


def test_the_config_file_of_a_run_from_an_earlier_release_is_migrated(config_file):
    values = Config().model_dump(mode="json", exclude={"loss": {"decoder", "refiner"}})
    values["loss"] |= {"lo": 0.5, "lr": 2}
    config_file.write_text(yaml.safe_dump(values))
    loss = load_config(str(config_file)).loss
    assert (loss.decoder, loss.refiner) == (0.5, 2)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.log_every_steps", False),
        ("model.backbone.weights", False),
        ("checkpoint.keep", False),
        ("run.dir", False),
        ("train.epochs", True),
        ("data.without_classes", True),
        ("model.backbone.name", True),
    ],
)
def test_affects_model_follows_the_metadata_of_fields_and_sections(key, expected):
    assert affects_model(key) is expected


def test_affects_model_rejects_an_unknown_key():
    with pytest.raises(KeyError):
        affects_model("train.epochs.count")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_windows_encoding_and_newlines_is_equal(encoding, config_file):
    config_file.write_text((ROOT / "configs/demo.yaml").read_text(), encoding, newline="\r\n")
    assert load_config(str(config_file)) == load_config("demo")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a: [",
        "- 1",
        "a: &a {b: *a}",
        "&a {train: [*a]}",
        "a: !!python/object/apply:os.getcwd []",
        "train: {epochs: 1}\ntrain: {seed: 1}",
    ],
)
def test_the_error_for_invalid_or_ambiguous_yaml_names_the_file(text, config_file):
    config_file.write_text(text)
    with pytest.raises(UserError, match=r"config\.yaml: (not valid YAML|expected)"):
        load_config(str(config_file))


def test_values_are_converted_by_the_schema_and_not_by_yaml(config_file):
    config_file.write_text(
        "train: {max_steps: 1e3, compile: no}\nrun: {dir: 2027-01-02}\ndata: {without_classes: [03001627, no, 1.10]}"
    )
    config = load_config(str(config_file), ["train.epochs=2.5e2", "data.path=~/x", "data.priors=null"])
    assert config.train.max_steps == 1000
    assert config.train.epochs == 250
    assert config.train.compile is False
    assert str(config.run.dir) == "2027-01-02"
    assert config.data.path == Path.home() / "x"
    assert config.data.without_classes == ("03001627", "no", "1.10")
    assert load_config("demo", ["data.without_classes=[03001627]"]).data.without_classes == ("03001627",)


@pytest.mark.parametrize("resolution", [32, 64, 128])
def test_the_papers_presets_differ_only_in_resolution(resolution):
    preset = f"res{resolution}"
    assert load_config(preset).model.resolution == resolution
    assert load_config(preset, ["model.resolution=32", "run.dir=runs/res32"]) == Config()


@pytest.mark.parametrize("path", sorted((ROOT / "shards").glob("*.yaml")), ids=lambda path: path.name)
def test_each_recipe_and_its_suggested_train_command_are_valid(path):
    config = load_recipe(path)
    for preset, overrides in re.findall(r"cpg3d train --config ([\w-]+)(.*)", path.read_text()):
        assert load_config(preset, overrides.split()).data.path == config.out


def test_the_manuals_key_table_is_the_generated_one():
    assert key_table.PAGE_PATH.read_text() == key_table.render_page(), "run `make docs`"
