"""The module that MLflow loads a logged model with. A copy travels in the model, beside this package as an archive.

It is an archive because MLflow uploads and downloads each file by itself.
"""

import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _unpacked() -> "tempfile.TemporaryDirectory[str]":
    folder = tempfile.TemporaryDirectory(prefix="orchestrator-code-")
    shutil.unpack_archive(Path(__file__).with_name("orchestrator.zip"), folder.name)
    return folder


def _load_pyfunc(path: str) -> Any:
    if "orchestrator" not in sys.modules:
        sys.path.insert(0, _unpacked().name)
    from orchestrator.jobs.serving import Served

    return Served(path)
