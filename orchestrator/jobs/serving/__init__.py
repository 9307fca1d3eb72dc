"""Using a finished run: `orc.load`, the `predict` command, and the model that MLflow serves."""

from orchestrator.jobs.serving.load import Served

__all__ = ["Served"]  # the loader inside every logged model imports it from here
