"""How `ray job submit` tells `ray.init` about the job. The public way to ask needs Ray to be running already."""

import json
import os
from typing import Any

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def submitted_job() -> dict[str, Any]:
    """The `runtime_env` and `metadata` of the job that this process belongs to. Empty if there is none."""
    return json.loads(os.environ.get(JOB_CONFIG) or "{}")
