"""`predict.pretrained`, with a tiny ViT in place of a download."""

import json

import numpy as np
import pictures
import pytest
import torch
from commands import refusal
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from orchestrator.cli.main import main
from orchestrator.data import pixels
from orchestrator.data.folders import Batches, Reading
from orchestrator.models.pretrained import Backbone, Processor

pytestmark = pytest.mark.slow
JOB = ["predict", "predict.pretrained=vit", "predict.image_size=8", "data.path=photos", "output=out.npy"]


@pytest.mark.parametrize("kind", ["ViTForImageClassification", "ViTModel"])
def test_no_weight_that_the_checkpoint_lacks_reaches_the_features(work, capsys, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = getattr(transformers, kind)(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).eval()
    model.save_pretrained("vit")
    (work / "vit/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    pictures.tidy_folder("photos", 2)
    assert main(JOB) == 0
    images = torch.stack([pixels.read(file, (3, 8, 8)) for file in sorted(work.glob("photos/*/*"))])
    output = model.base_model(2 * images - 1)
    expected = output.pooler_output if kind == "ViTModel" else output.last_hidden_state[:, 0]
    assert_close(np.load("out.npy"), expected.detach().numpy())
    assert "predict.image_size" in refusal(capsys, *JOB, "predict.image_size=12")

    stored = load_file("vit/model.safetensors")
    kept = {name: value.clone() for name, value in stored.items() if "cls_token" not in name}
    save_file(kept, "vit/model.safetensors", {"format": "pt"})
    assert "would be random" in refusal(capsys, *JOB)


@pytest.mark.parametrize("kind", ["vit", "half", "mae", "jepa", "clip", "siglip"])
def test_features_are_transformers_own(work, kind):
    model, processor = pictures.tiny_backbone(kind, "model")
    rows = np.random.default_rng(0).integers(0, 256, (3, 20, 31, 3), np.uint8)
    (work / "photos").mkdir()
    for n, row in enumerate(rows):
        Image.fromarray(row).save(f"photos/{n}.png")
    np.save("rows.npy", rows)
    given = processor(list(map(Image.fromarray, rows)), return_tensors="pt")
    model.config.mask_ratio = 0.0
    with torch.no_grad():
        output = model.get_image_features(**given) if kind in ("clip", "siglip") else model(**given)
    tokens = output.last_hidden_state
    expected = tokens[:, 0] if kind == "mae" else tokens.mean(1) if kind == "jepa" else output.pooler_output
    for path in ("photos", "rows.npy"):
        assert main(["predict", "predict.pretrained=model", f"data.path={path}", "output=out.npy"]) == 0
        assert_close(np.load("out.npy"), expected.numpy(), rtol=1e-4, atol=1e-5)


def test_a_saved_copy_of_a_classifier_finds_the_same_kept_features(work):
    from transformers import ViTForImageClassification

    ViTForImageClassification(pictures.tiny_backbone("vit", "first")[0].config).half().save_pretrained("first")
    (first := Backbone("first")).save(work / "second")
    assert Backbone("first").digest() == first.digest() == Backbone("second").digest()


def test_a_key_that_the_command_does_not_use_is_named(work, capsys):
    refused = refusal(capsys, "train", "predict.pretrained=vit", "predict.preprocess=none", "train.epochs=0")
    assert "train does not use predict.pretrained. For heads" in refused


def test_a_model_that_can_mask_but_does_not_gives_its_pooled_output(work):
    transformers = pytest.importorskip("transformers")
    model = transformers.HieraModel(transformers.HieraConfig(embed_dim=8, depths=[1, 1, 1, 1])).eval()
    model.save_pretrained("hiera")
    transformers.BitImageProcessor().save_pretrained("hiera")
    x = torch.randn(1, 3, 224, 224)
    assert_close(Backbone("hiera")(x), model(x).pooler_output)


class LikeTimm:
    """As the processor of a timm checkpoint, which needs torchvision: it always resizes, and takes no options."""

    def __init__(self):
        self.data_config = {"mean": (0.5, 0.25, 0.0), "std": (0.5, 0.5, 0.25)}

    def __call__(self, image, return_tensors):
        mean, std = self.data_config.values()
        return {
            "pixel_values": torch.tensor((np.array(image.resize((8, 8))) / 255 - mean) / std).permute(2, 0, 1)[None]
        }


def test_timms_processor_leaves_the_size_that_was_asked_for():
    image = Image.new("RGB", (20, 30), (200, 100, 50))
    colour = Processor(LikeTimm(), [])(image)[:, :1, :1]
    processor = Processor(LikeTimm(), [12, 6])
    assert_close(processor(image), colour.expand(3, 12, 6))
    floats = np.array(image).transpose(2, 0, 1)[None] / 255
    assert_close(Batches(floats, 1, Reading([], processor=processor)).first(1)[0][0], colour.expand(3, 30, 20))
