"""The pretrained models that tests use. Run as a script, this downloads them for tests that will have no network."""

import pytest

DISTILBERT, DINOV2 = "distilbert/distilbert-base-uncased", "facebook/dinov2-small"


def _fetch(name, **options):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], **options)


def downloaded(name):
    """The model's folder. The test is skipped if it is neither here nor to be had."""
    pytest.importorskip("transformers")
    for only_here in (True, False):
        try:
            return _fetch(name, local_files_only=only_here)
        except Exception as error:
            cause = type(error).__name__
    pytest.skip(f"{name} could not be downloaded ({cause})")


if __name__ == "__main__":
    for model in (DISTILBERT, DINOV2):
        _fetch(model)
