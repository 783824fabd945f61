"""DINOv2's position embeddings, which are resized to the model's images."""

import numpy as np
import pytest

from tests.python.recipes import kit

PRETRAINED = np.random.default_rng(0).normal(size=(1, 1 + 5 * 5, 8)).astype(np.float32)


def backbone_for(grid):
    import keras_hub

    backbone = keras_hub.models.DINOV2Backbone(
        *(4, 1, 8, 2, 8), image_shape=(4 * grid, 4 * grid, 3), position_embedding_shape=(20, 20)
    )
    backbone.embeddings.position_embeddings.assign(PRETRAINED)
    return backbone


def resized(grid):
    from roundel.recipes.models.dinov2 import resize_positions_as_pytorch_does

    resize_positions_as_pytorch_does(backbone := backbone_for(grid))
    return backbone.embeddings.interpolated_position_embeddings.numpy()


@pytest.mark.parametrize("grid", [3, 5, 8])
def test_they_are_resized_as_in_pytorch(single, grid):
    import torch

    image = torch.from_numpy(PRETRAINED[0, 1:]).T.reshape(1, 8, 5, 5)
    patches = torch.nn.functional.interpolate(image, grid, mode="bicubic").reshape(8, -1).T
    expected = np.concatenate([PRETRAINED[0, :1], patches.numpy()])
    np.testing.assert_allclose(kit.on_root(single, resized, grid)[0], expected, atol=1e-5)


def answers_before_and_after_saving(path):
    import keras

    from roundel.recipes.models.saving import write_keras_file

    backbone, pixels = backbone_for(3), keras.Input((12, 12, 3))
    model = keras.Model(pixels, backbone({"images": pixels}))
    backbone.embeddings.interpolated_position_embeddings.assign(PRETRAINED[:, :10] - 1)
    images = np.ones((1, 12, 12, 3), np.float32)
    answers = [model(images).numpy()]
    for _ in range(2):
        write_keras_file(model, path)
        model = keras.saving.load_model(path)
        answers.append(model(images).numpy())
    assert tuple(backbone.get_config()["position_embedding_shape"]) == (20, 20)
    return answers


def test_a_saved_model_has_the_trained_ones(single, tmp_path):
    before, *after = kit.on_root(single, answers_before_and_after_saving, tmp_path / "model.keras")
    for each in after:
        np.testing.assert_array_equal(each, before)
