"""Loading a backbone's weights, and the errors for invalid settings."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from cpg3d.config.loading import load_config
from cpg3d.config.schema import BackboneConfig
from cpg3d.errors import UserError
from cpg3d.models.backbone import Backbone
from cpg3d.models.cpg3d import CPG3D


def load_backbone(weights_directory):
    return Backbone(BackboneConfig(name="test_resnet", weights=weights_directory, image_size=32), pretrained=True)


def test_weights_are_loaded_from_a_directory(tmp_path):
    state_dict = timm.create_model("test_resnet").state_dict()
    save_file(state_dict, tmp_path / "model.safetensors")
    assert torch.equal(load_backbone(tmp_path).trunk.state_dict()["conv1.0.weight"], state_dict["conv1.0.weight"])


def test_missing_corrupt_or_mismatched_weights_are_errors(tmp_path):
    with pytest.raises(UserError, match=r"model\.safetensors: no such file"):
        load_backbone(tmp_path)
    (tmp_path / "model.safetensors").write_text("not a safetensors file")
    with pytest.raises(UserError, match="cannot get the weights of test_resnet"):
        load_backbone(tmp_path)
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="cannot get the weights of test_resnet"):
        load_backbone(tmp_path)


def test_an_unknown_model_name_is_an_error():
    with pytest.raises(UserError, match="no such model"):
        Backbone(BackboneConfig(name="vgg61"), pretrained=True)


def test_the_error_for_missing_stages_names_them():
    with pytest.raises(UserError, match=r"resnet18 has no feature maps \[2, 5, 8, 11\].*model\.backbone\.stages"):
        CPG3D(load_config("fast", ["model.backbone.name=resnet18"]).model, 2, pretrained=False)
