"""Folders of images for the tests."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def stripes(across, generator, size=(12, 12)):
    lines = (np.arange(12) // 3 % 2 * 180)[:, None] + generator.integers(0, 70, (12, 12))
    return Image.fromarray((lines if across else lines.T).astype(np.uint8)).resize(size)


def tidy_folder(root, count=20, seed=0):
    """Two classes that a flip or a small shift leaves as they are."""
    generator = np.random.default_rng(seed)
    for name in ("across", "down"):
        Path(root, name).mkdir(parents=True)
        for n in range(count):
            stripes(name == "across", generator).save(Path(root, name, f"{n:02}.png"))


def untidy_folder(root):
    """As `tidy_folder`, with 7 more images in each class, of every kind, and what operating systems leave behind."""
    tidy_folder(root)
    generator = np.random.default_rng(1)
    for name in ("across", "down"):
        folder, image = Path(root, name), stripes(name == "across", generator)
        (folder / "more").mkdir()
        stripes(name == "across", generator, (40, 25)).convert("RGB").save(folder / "more" / "Large.JPG")
        image.convert("P").save(folder / "palette.gif")
        image.convert("CMYK").save(folder / "print.tiff")
        image.convert("RGBA").save(folder / "=alpha.PNG")
        image.point(lambda value: 255 * (value > 128)).convert("1").save(folder / "bits.bmp")
        Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(folder / "deep.png")
        drawing = Image.new("LA", image.size, 0)
        drawing.putalpha(image.point(lambda value: 255 - value))
        drawing.save(folder / "drawing.png")
        for junk in (".DS_Store", "._00.png", "Thumbs.db", "notes.txt"):
            (folder / junk).write_text("not an image")
    for junk in (".ipynb_checkpoints", "__MACOSX"):
        Path(root, junk).mkdir()
        Path(root, junk, "00.png").write_text("not an image")


def tiny_backbone(kind, folder):
    """A checkpoint with random weights, whose processor resizes, and for CLIP crops."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    vision = sizes | {"image_size": 16, "patch_size": 4, "initializer_range": 0.3}
    both, square = {"vision_config": vision, "text_config": sizes | {"vocab_size": 9}}, {"height": 16, "width": 16}
    name, config, processor, options = {
        "vit": ("ViT", vision, "ViT", {"size": square}),
        "half": ("ViT", vision, "ViT", {"size": square, "do_normalize": False}),
        "jepa": ("IJepa", vision, "ViT", {"size": square}),
        "mae": ("ViTMAE", vision, "ViT", {"size": square}),
        "clip": ("CLIP", both, "CLIP", {"size": {"shortest_edge": 18}, "crop_size": square}),
        "siglip": ("Siglip", both, "Siglip", {"size": square}),
    }[kind]
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**config)).eval()
    (model.half() if kind == "half" else model).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**options).save_pretrained(folder)
    return model.float(), transformers.AutoImageProcessor.from_pretrained(folder)


def logged_model(run):
    import mlflow

    from orchestrator.tracking import mlflow_store

    mlflow.set_tracking_uri(mlflow_store.resolve(None))
    run_id = json.loads(Path(run, "run.json").read_text())["mlflow_run_id"]
    return mlflow.pyfunc.load_model(f"runs:/{run_id}/model")
