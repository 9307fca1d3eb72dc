"""Random tables in random dialects and formats come back with their values, or are refused with the cause."""

import csv
import datetime
import io
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from orchestrator import OrchestratorError
from orchestrator.data import table
from orchestrator.data.config import DataConfig

WORDS = ["red", "Zürich", "a,b", "x;y", 'say "hi"', "two words", "o'clock", "a|b", "€ & µ", "two\nlines", "average"]
NAMES = ["area", "Größe", "price (USD)", "Row #", "a, b", "2019", "when; where"]
DATE_FORMS = ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"]
ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
EPOCH = datetime.date(1970, 1, 1)


def random_table(rng):
    rows = rng.choice([3, 8, 40, 250])
    words = rng.sample(WORDS, 3)
    makers = [
        lambda: rng.randint(-3000, 3000),
        lambda: round(rng.uniform(-5000, 5000), 2),
        lambda: rng.randint(1000, 9999) / 1000,
        lambda: rng.choice(words),
        lambda: EPOCH + datetime.timedelta(rng.randrange(15_000, 21_000)),
    ]
    columns = {}
    for name in rng.sample(NAMES, rng.randint(1, 5)):
        make, gaps = rng.choice(makers), rng.choice([0, 0.2])
        columns[name] = [None if n and rng.random() < gaps else make() for n in range(rows)]
    columns["target"] = [rng.randint(1, 10**5) / 8 for _ in range(rows)]
    return dict(rng.sample(list(columns.items()), len(columns)))


def save_as_text(columns, rng):
    """Returns the options that settle any doubt."""
    delimiter, decimal, dates = rng.choice(",;\t|"), rng.choice(".,"), rng.choice(DATE_FORMS)
    missing, grouping = rng.choice(["", "NA", "?"]), rng.choice(["", "", ","])

    def spelt(cell):
        if isinstance(cell, int | float):
            text = format(cell, grouping)
            return text.translate(str.maketrans(".,", ",.")) if decimal == "," else text
        return missing if cell is None else cell if isinstance(cell, str) else cell.strftime(dates)

    out = io.StringIO()
    out.write(rng.choice(["", "", "Report\n\n", "Sales, by shop\nMay\n"] if len(columns) > 3 else ["", "Report\n"]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([list(columns), *([spelt(cell) for cell in row] for row in zip(*columns.values()))])
    Path("t").write_bytes(out.getvalue().replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(ENCODINGS)))
    options = {"decimal": "comma" if decimal == "," else "point"}
    options["date_order"] = "month_first" if dates.startswith("%m") else "day_first"
    # In a file divided by commas, 1.234 is by definition a little over one, unless the user says otherwise.
    return options, {"decimal": "comma"} if (delimiter, decimal, grouping) == (",", ",", ",") else {}


def check(seed):
    """Returns whether the table was read with no help."""
    rng = random.Random(seed)
    columns, form = random_table(rng), rng.choice(["text"] * 6 + ["xlsx", "parquet"])
    settling, needed = save_as_text(columns, rng) if form == "text" else ({}, {})
    if form == "parquet":
        pd.DataFrame(columns).to_parquet("t")
    elif form == "xlsx":
        with open("t", "wb") as file:
            pd.DataFrame(columns).to_excel(file, index=False, engine="openpyxl", startrow=rng.choice([0, 2]))
    try:
        found, unaided = table.read(DataConfig("table", "t", target="target", **needed), None, "mse"), True
    except OrchestratorError as error:
        assert re.search(r"Row \d+, column .*data\.(decimal|date_order)=", str(error)), (seed, error)
        found, unaided = table.read(DataConfig("table", "t", target="target", **settling), None, "mse"), False
    assert list(found.sheet.frame.columns) == list(columns), seed
    for name, cells in columns.items():
        values = found.values[name]
        if isinstance(cells[0], str):
            assert [None if code < 0 else values.spellings[code] for code in values.codes] == cells, seed
            continue
        if isinstance(cells[0], datetime.date):
            values, cells = values.days, [cell and (cell - EPOCH).days for cell in cells]
        np.testing.assert_array_equal(values, np.array(cells, float), err_msg=f"seed {seed}, column {name}")
    return unaided


@pytest.mark.slow
def test_random_tables_come_back(work):
    assert sum(map(check, range(150))) >= 135
