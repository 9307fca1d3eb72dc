"""Table 1 of Deep Ensembles (Lakshminarayanan, Pritzel and Blundell, arXiv 1612.01474), from your own files.

    python examples/deep_ensembles.py concrete.csv:strength energy.csv:heating_load yacht.csv:resistance

Each argument is FILE:TARGET. One with "=" is passed on to `orchestrator train`.
"""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from orchestrator.cli.main import main

PROTOCOL = [
    "placement=local", "data=table", "data.task=regression", "data.test_fraction=0.1", "data.split_seed=1",
    "data.repeats=20", "model=ensemble", "model.members=5", "model.hidden=50", "loss=gaussian_nll",
    "optimizer.lr=0.01", "train.epochs=40", "train.batch_size=100", "tracking.enabled=false",
]  # fmt: skip

if __name__ == "__main__":
    tables, overrides = ([a for a in sys.argv[1:] if ("=" in a) == passed_on] for passed_on in (False, True))
    if not tables:
        sys.exit(__doc__)
    for path, _, target in (table.rpartition(":") for table in tables):
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
            if main(
                ["train", *PROTOCOL, f"data.path={path}", f"data.target={target}", f"output_dir={folder}", *overrides]
            ):
                sys.exit(1)
            result = json.loads(Path(folder, "result.json").read_text())
        scores = (
            f"{name} {value:.2f} +- {result['test_standard_error'][name]:.2f}" for name, value in result["test"].items()
        )
        print(f"{Path(path).stem:<12}", "   ".join(scores))
