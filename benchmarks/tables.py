"""Time and memory of reading a table, at two sizes ten times apart: `python -m benchmarks.tables [ROWS]`."""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.data import table
from orchestrator.data.config import DataConfig

FORMS = ("commas.csv", "semicolons.csv", "typed.parquet", "typed.xlsx")
_WORKBOOK_SHARE = 20  # a workbook gets this many times fewer rows


def write(path: Path, rows: int) -> None:
    """Six numeric columns, a category, a date, an id and the target."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{n}": random.normal(size=rows).round(4) for n in range(6)})
    frame["city"] = random.choice(["Zürich", "Bern", "Genève"], rows)
    frame["day"] = np.datetime64("2020-01-01") + random.integers(0, 1000, rows)
    frame["id"] = [f"row-{n}" for n in range(rows)]
    frame["y"] = random.normal(size=rows).round(4)
    if path.suffix == ".csv":
        frame.to_csv(path, index=False, **({"sep": ";", "decimal": ","} if "semi" in path.name else {}))
    else:
        (frame.to_parquet if path.suffix == ".parquet" else frame.to_excel)(path, index=False)


def measure(path: Path, small: Path) -> tuple[float, float]:
    """Processor seconds, and the MB that reading adds to the peak. `small` warms the libraries up."""
    table.load(DataConfig("table", str(small), target="y"), 0, None)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    table.load(DataConfig("table", str(path), target="y"), 0, None)
    return time.process_time() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for form in FORMS:
            path, small = Path(folder, form), Path(folder, f"small-{form}")
            write(small, 100)
            fewer = rows // _WORKBOOK_SHARE if path.suffix == ".xlsx" else rows
            found = []
            for count in (fewer, 10 * fewer):
                in_own_process(write, path, count)  # a child would inherit this process's peak
                found.append(in_own_process(measure, path, small))
                print(f"{form:<16}{count:>10,} rows {found[-1][0]:7.2f} s {found[-1][1]:7.0f} MB", flush=True)
            seconds, memory = (large / max(little, 1e-9) for little, large in zip(*found))
            print(f"{'':<16}ten times the rows: {seconds:.1f}x the time, {memory:.1f}x the memory")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
