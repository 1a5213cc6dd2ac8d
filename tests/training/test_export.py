"""Writing the best weights when validations are more frequent than writes can be."""

from copy import deepcopy

import torch
from support import load_last_checkpoint, train_in_process

from cpg3d.bundle.format import load_weights
from cpg3d.training import export, rate_limit
from cpg3d.training.validation import Validator


def test_a_deferred_write_has_the_weights_of_the_best_step(three_class_data, tmp_path, monkeypatch):
    ious = iter([0.1, 0.2, 0.3, 0.25, 0.15])
    weights_by_validation = []
    written_steps = []
    save_weights = export.save_weights

    def compute_mean_iou(validator):
        weights_by_validation.append(deepcopy(validator.engine.model.state_dict()))
        return next(ious)

    def record_write(directory, record, weights):
        written_steps.append(record.step)
        save_weights(directory, record, weights)

    monkeypatch.setattr(rate_limit, "MAX_TIME_FRACTION", 1e-9)
    monkeypatch.setattr(Validator, "compute_mean_iou", compute_mean_iou)
    monkeypatch.setattr(export, "save_weights", record_write)
    train_in_process(
        three_class_data, tmp_path, "train.epochs=5", "train.validate_every_epochs=1", "train.batch_size=8"
    )
    steps_per_epoch = load_last_checkpoint(tmp_path).record.step // 5
    assert written_steps == [steps_per_epoch, 3 * steps_per_epoch]
    _, exported_weights = load_weights(tmp_path)
    torch.testing.assert_close(exported_weights, weights_by_validation[2], rtol=0, atol=0)
