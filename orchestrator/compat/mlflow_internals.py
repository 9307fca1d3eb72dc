"""MLflow's private interfaces. Each function says why no public one will do."""

import math
import sqlite3
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any


def override(name: str, value: Any, applies: Callable[[], bool]) -> None:
    """Give a setting another default while `applies()`. MLflow has only the environment, which all threads share."""
    if (variable := getattr(sys.modules["mlflow.environment_variables"], name, None)) is not None:
        usual = variable.get
        variable.get = lambda: value if applies() and not variable.defined else usual()


def insert_points(store: Path, run_id: str, points: Iterable[tuple[str, float, int, int]]) -> None:
    """Add (key, value, time, step) to a run's curves in a local store. MLflow's own way takes 40 times as long."""
    rows = [(key, 0 if math.isnan(value) else value, math.isnan(value), *rest, run_id) for key, value, *rest in points]
    with closing(sqlite3.connect(store, timeout=20)) as database, database:
        columns = "key, value, is_nan, timestamp, step, run_uuid"
        database.executemany(f"insert or ignore into metrics ({columns}) values (?, ?, ?, ?, ?, ?)", rows)


def would_migrate(uri: str) -> bool:
    """Would opening this store change its tables? MLflow does that without a word, and locks older ones out."""
    from mlflow.store.db import utils
    from sqlalchemy import NullPool, create_engine

    return not utils._all_tables_exist(create_engine(uri, poolclass=NullPool))
