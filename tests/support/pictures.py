"""Folders of images for the tests."""

from pathlib import Path

import numpy as np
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
