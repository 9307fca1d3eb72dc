"""Tables as people really bring them: each is read rightly, or is refused with the cause."""

import datetime
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from torch.testing import assert_close

from orchestrator import OrchestratorError
from orchestrator.data import export, features, limits, table
from orchestrator.data.config import DataConfig
from orchestrator.data.dates import Dates

pytestmark = pytest.mark.usefixtures("work")


def read(content, name="t.csv", loss="auto", **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return table.read(DataConfig("table", name, **{"target": "y"} | options), None, loss)


def column(cells, **options):
    """A table whose column x has these cells."""
    return read("x,z,y\n" + "".join(f'"{cell}",{n}.5,{n}.25\n' for n, cell in enumerate(cells)), **options)


def learnt(found):
    return found.data(np.arange(len(found)), np.arange(0), np.arange(0))


def notes(found):
    return "\n".join(learnt(found).notes)


def refused(message):
    return pytest.raises(OrchestratorError, match=message)


def workbook(rows, name="t.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)
    return book


def days(*moments):
    return [(pd.Timestamp(moment) - pd.Timestamp(0)) / pd.Timedelta(days=1) for moment in moments]


@pytest.mark.parametrize("ignore", [[], ["tags"]])
def test_a_list_in_one_column_does_not_make_thousands_of_another(ignore):
    found = read('x,tags,y\n1.234,"1,2",1\n2.345,"2,3",2\n', ignore=ignore)
    assert list(found.values["x"]) == [1.234, 2.345] and found.sheet.decimal is None
    assert ("data.decimal=comma" in notes(found)) == (not ignore)


def test_another_column_only_lifts_a_refusal_and_that_is_noted():
    text = "x;tags;y\n1.234;1,2;1\n2.345;2,3;2\n"
    assert "'1.234' (row 2) is read as separating thousands, since column 'tags'" in notes(read(text))
    with refused("Row 2, column 'x'.*data.decimal"):
        read(text, ignore=["tags"])
    assert list(read('x,y\n"1,234",0.5\n"2,345",1.5\n').values["x"]) == [1234, 2345]


@pytest.mark.parametrize("decimal", ["auto", "comma"])
def test_a_typed_number_is_never_parsed_again(decimal):
    workbook([["x", "tags", "y"], [1.234, "1,2", 1], [2.345, "2,3", 2], ["n/a", "3,4", 3]])
    exact = [Decimal("1.234"), Decimal("2.345"), None]
    parquet.write_table(pa.table({"x": exact, "tags": ["1,2", "2,3", "3,4"], "y": [1, 2, 3]}), "t.parquet")
    for name in ("t.xlsx", "t.parquet"):
        np.testing.assert_array_equal(read(None, name, decimal=decimal).values["x"], [1.234, 2.345, np.nan])


@pytest.mark.parametrize("row", [2, 1002, 2502])
@pytest.mark.parametrize(("cell", "message"), [("1.500", "data.decimal"), ("broken", "not a plain number")])
def test_a_cell_gets_the_same_answer_in_any_row(row, cell, message):
    with refused(f"Row {row}, column 'x'.*{message}"):
        read("x;y\n" + "".join(f"{cell if n == row else n % 900};{n}\n" for n in range(2, 3000)))


def test_the_encoding_is_that_of_the_whole_file():
    found = read(("x,y\n" + "plain text here,1\n" * 70_000 + "Zürich,2\n").encode("cp1252"))
    assert found.sheet.frame.x.iloc[-1] == "Zürich"


@pytest.mark.parametrize("title", ["", "Shirts\n\n"])
@pytest.mark.parametrize("rows", [2, 300])
def test_a_mark_inside_cells_is_not_the_delimiter(title, rows):
    found = read(f"{title}size,tags,y\n" + "".join(f"{n},red;big,{n}\n" for n in range(rows)))
    assert list(found.sheet.frame.columns) == ["size", "tags", "y"] and len(found) == rows


def test_an_unclosed_quote_never_swallows_rows_in_silence():
    text = 'y,grade,part\n1.4,bad,x\n1.5,good,"big\n1.6,good,x\n1.7,bad,x\n1.8,good,{}\n1.9,bad,x\n'
    for ending in ('5" pipe', "x"):
        with refused("Row 3 of t.csv opens a quote that is not closed"):
            read(text.format(ending))
    assert "Row 3 of t.csv has a quoted cell over 4 lines" in notes(read(text.format('5"')))
    honest = read('x,note,y\n1,"two\nlines",1.5\n2,"say ""hi""",2.5\n')
    assert list(honest.sheet.frame.note) == ["two\nlines", 'say "hi"'] and not honest.sheet.notes


@pytest.mark.parametrize(("cell", "shown"), [("#DIV/0!", "#DIV/0!"), ("#REF!", "#REF!"), ("=1+1", "a formula with no")])
def test_a_cell_that_a_spreadsheet_could_not_compute_is_named(cell, shown):
    workbook([["z", "x", "y"], [1, 1.5, 1.5], [2, cell, 2.5], [3, 3.5, 3.5]])
    assert f"Cell B3, column 'x' of t.xlsx, is {shown}" in notes(read(None, "t.xlsx"))
    workbook([["z", "x", "y"], [1, cell, 1.5], [2, cell, 2.5]])
    with refused("Cell B2.*no cell of that column has a value"):
        read(None, "t.xlsx")


def test_the_run_names_the_encoding_and_takes_another():
    content = ("город;y\n" + ("Москва;1,5\n" + "Казань;2,5\n") * 3).encode("cp1251")
    assert "Read t.csv as cp1252 text, divided by semicolons, header in row 1, decimal commas" in notes(read(content))
    facts = learnt(read(content, encoding="cp1251")).facts
    assert facts.table["features"] == [{"name": "город", "categories": ["казань", "москва"]}]
    assert table.encode("t.csv", facts).inputs[0][:2].tolist() == [[0, 1], [1, 0]]
    with refused("not text in utf-8.*data.encoding"):
        read(content, encoding="utf-8")


def test_the_delimiter_and_the_header_row_can_be_named():
    assert list(read("x y\n1 2\n3 4\n", delimiter="space").values["x"]) == [1, 3]
    assert list(read("a:b\nx:y\n1:2\n3:4\n", delimiter=":", header=2).values["x"]) == [1, 3]
    assert list(read("0.5,1.5\n1,2\n3,4\n", header=True, target="1.5").values["0.5"]) == [1, 3]


HEADERLESS = {
    "commas": "A,0.785,12\nB,0.209,24\nA,0.343,25\nB,0.5,3\n",
    "whole numbers": "7,785,12\n5,209,24\n6,343,25\n4,5,3\n",
    "words": "a,x,p\nb,x,q\na,w,p\nb,w,q\n",
    "aligned": '18.0   8   12\t"a b"\n9.0    ?   24\t"c"\n15.5   4   25\t"a b"\n16.0   6   3\t"d e f"\n',
}


@pytest.mark.parametrize("form", HEADERLESS)
def test_a_first_row_of_data_is_not_taken_for_the_header(form):
    for target in ("y", "12", "p"):
        with refused("Row 1 .* data.header=false"):
            read(HEADERLESS[form], target=target)
    found = read(None, header=False, target="3")
    assert (len(found), found.targets) == (4, ["column_3"])


def test_a_run_with_no_header_predicts_by_position():
    data = learnt(read("1.5,A,10\n2.5,B,20\n3.5,A,40\n4.5,B,30\n", header=False, target="column_1"))
    for content in ("9,A,10\n9,B,20\n", "A,10\nB,20\n", "column_3,column_2\n10,A\n20,B\n"):
        Path("new.csv").write_text(content)
        assert_close(table.encode("new.csv", data.facts).inputs[0], data.train.tensors[0][:2])
    Path("new.csv").write_text("9,A,\n")
    assert table.encode("new.csv", data.facts).inputs[0].tolist() == [[1, 0, 0]]
    Path("new.csv").write_text("1,9,A,10\n")
    with refused("4 columns, but the training file had 3"):
        table.encode("new.csv", data.facts)


@pytest.mark.parametrize("names", ["0,1,y", "2019,2020,y", "400.5,410.5,y", "0,1,2"])
def test_numbers_can_be_names(names):
    assert len(read(f"{names}\n5,6,7\n8,9,1\n", target=names[-1])) == 2


def test_unnamed_index_columns_are_skipped():
    text = ",,x,y\n" + "".join(f"{n},{n + 5},0.{n},{n}.5\n" for n in range(9))
    assert learnt(read(text)).facts.shape == [1]
    with refused("no column 'why'.*x, y"):
        read(text, target="why")


def test_codes_that_are_mostly_digits_are_left_out():
    cells = [f"{'KX ' * (n % 7 == 0)}{'B/7 ' * (n % 7 == 1)}{10_000 + 37 * n}" for n in range(60)]
    assert "'x' is left out: it holds codes" in notes(column(cells))


@pytest.mark.parametrize(
    "values",
    [
        ("0", "1", "2", "3+"),
        ("direct", "1 stop", "2 stops"),
        ("< 50 EUR", "50 - 200 EUR", "> 200 EUR", "unknown"),
        ("2", "4", "more"),
    ],
)
def test_ranges_and_a_few_values_are_categories(values):
    found = column(values * 5)
    assert learnt(found).facts.table["features"][0]["categories"] == sorted(value.lower() for value in values)
    assert "'x' is read as categories" in notes(found)


@pytest.mark.parametrize("cells", [[1, 2, 3] * 9 + ["two"], [*range(1000, 1030), "A1234"], [*range(40), *["ask"] * 3]])
def test_a_stray_word_among_numbers_is_refused(cells):
    with refused(f"column 'x'.*'{cells[-1]}', which is not a plain number"):
        column(cells)


def test_versions_durations_and_a_name_that_is_also_a_value():
    assert "'x' is read as categories" in notes(column(["1.0.2", "1.10.0", "2.1"] * 4))
    frame = pd.DataFrame({"x": pd.to_timedelta([1, 90], unit="min"), "y": [1.5, 2.5]})
    frame.to_parquet("t.parquet")
    workbook([["x", "y"], *zip(map(pd.Timedelta.to_pytimedelta, frame.x), frame.y)])
    for name in ("t.parquet", "t.xlsx"):
        assert list(read(None, name).values["x"]) == [60, 5400]
    assert read("first  name,y\n" + "a  b,y\nc  d,n\n" * 3).classes == ["n", "y"]


def test_one_run_reports_every_problem():
    rows = [[n, n + 0.5, n, n + 0.5] for n in range(30)]
    rows[3][0], rows[5][1], rows[7][3], rows[9] = "x", "inf", "dear", [*rows[9], 1]
    Path("test.csv").write_text("a,b,y\n1,2,3\n")
    with pytest.raises(OrchestratorError) as error:
        read("a,b,c,y\n" + "\n".join(",".join(map(str, row)) for row in rows), ignore=["d"], test_path="test.csv")
    for part in ("Row 5, column 'a'", "Row 7, column 'b'", "Row 9, column 'y'", "Row 11 of", "'d'", "no column 'c'"):
        assert part in str(error.value)


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%m/%d/%y", "%d-%b-%Y", "%a, %B %d, %Y", "%d %b %Y"]
    + ["%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M:%S+00:00", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M"],
)
def test_dates_in_any_spelling(form):
    moments = [datetime.datetime(2024, 1, 15, 18, 30), datetime.datetime(2023, 3, 2, 0, 5)]
    expected = days(*(moment if "%M" in form else moment.date() for moment in moments))
    assert list(column(moment.strftime(form) for moment in moments).values["x"].days) == pytest.approx(expected, 1e-13)


def test_doubtful_dates():
    cells = ["01/02/2024", "03/04/2024"]
    with refused("Row 2, column 'x'.*data.date_order"):
        column(cells)
    with refused("Row 2.*day first, but row 3 has the month first"):
        column(["13/02/2024", "02/13/2024"])
    found = column(cells, date_order="month_first")
    assert list(found.values["x"].days) == days("2024-01-02", "2024-03-04")
    assert_close(table.encode("t.csv", learnt(found).facts).inputs[0], learnt(found).train.tensors[0])
    assert "Row 4, column 'x' of t.csv, is '2024-02-30', which is not a date" in notes(
        column(["2024-01-01", "2024-01-02", "2024-02-30"])
    )
    assert list(column(["2024-01-01 02:00+02:00"] * 2).values["x"].days) == days("2024-01-01") * 2
    assert "date columns" not in notes(column(["2011-12", "2012-13", "2010-11"] * 3))


@pytest.mark.parametrize("categorical", [[], ["x"]])
def test_a_date_is_the_same_in_any_format(categorical):
    dates = [datetime.date(2024, 1, 15), datetime.date(2024, 2, 1), datetime.date(2025, 3, 9)] * 2
    data = learnt(column((date.strftime("%d.%m.%Y") for date in dates), categorical=categorical))
    frame = pd.DataFrame({"x": dates, "z": np.arange(6) + 0.5})
    frame.to_excel("new.xlsx", index=False)
    frame.to_parquet("new.parquet")
    for source in ("new.xlsx", "new.parquet", frame.assign(x=pd.to_datetime(frame.x)), frame.astype(str)):
        assert_close(table.encode(source, data.facts).inputs[0], data.train.tensors[0], rtol=0, atol=0)


def test_average_is_a_category_unless_the_numbers_are_averages():
    text = "grade,x,y\n" + "good,1,10.5\nbad,3,20.5\n" * 4
    assert len(read(text + "average,2,11.5\n")) == len(read(text + "total,2,11.5\n")) == 9
    for last in ("Average,2,15.5", "Total:,16,"):
        with refused("Row 10 .* a total or an average"):
            read(text + last + "124" * last.endswith(","))


def test_written_cells_keep_their_types():
    rows = [["day", "open", "code", "x", "y"]]
    rows += [[datetime.datetime(2024, 1, n), n > 1, str(n), n + 0.5, n] for n in (1, 2)]
    workbook(rows)
    sheet = read(None, "t.xlsx").sheet
    for name in ("p.xlsx", "p.parquet"):
        export.write(sheet, {"prediction": np.array([0.5, 1.5])}, Path(name))
    written = [list(row[:-1]) for row in openpyxl.load_workbook("p.xlsx").active.values]
    assert written == rows and list(map(type, written[1])) == list(map(type, rows[1]))
    assert [list(row.values())[:-1] for row in parquet.read_table("p.parquet").to_pylist()] == rows[1:]


def test_long_ids_and_nested_cells_pass_through():
    ids = [2**60 + 1, None]
    zoned = pd.to_datetime(["2024-01-01T00:00Z"] * 2)
    parquet.write_table(pa.table({"id": ids, "tags": [[1], [2, 3]], "at": zoned, "y": [1.5, 2.5]}), "t.parquet")
    sheet = read(None, "t.parquet").sheet
    for name in ("p.parquet", "p.csv", "p.xlsx"):
        export.write(sheet, {}, Path(name))
    assert parquet.read_table("p.parquet")["id"].to_pylist() == ids
    assert str(ids[0]) in Path("p.csv").read_text() and openpyxl.load_workbook("p.xlsx").active["A2"].value == str(
        ids[0]
    )


@pytest.mark.parametrize(("content", "written"), [("x\n1.234\n2\n", "x,p\n1.234,0.5"), ("x\n1,5\n2\n", "x;p\n1,5;0,5")])
def test_a_single_column(content, written):
    facts = learnt(read("x,y\n1.5,1.5\n2.5,2.5\n")).facts
    Path("new.csv").write_text(content)
    export.write(table.encode("new.csv", facts).sheet, {"p": np.array([0.5, 1])}, Path("p.csv"))
    assert Path("p.csv").read_text().startswith(written)


def test_which_sheet_is_read():
    book = workbook([["x", "y"], [1, 1.5], [2, 2.5]])
    with refused("no filled sheet 'typo'.*Sheet"):
        read(None, "t.xlsx", sheet="typo")
    book.create_sheet("Read me", 0).append(["About this file"])
    book.save("t.xlsx")
    assert "sheet 'Sheet'" in notes(read(None, "t.xlsx"))
    book.copy_worksheet(book["Sheet"])
    book.save("t.xlsx")
    with refused("several sheets"):
        read(None, "t.xlsx")


@pytest.mark.parametrize(("loss", "classes"), [("auto", 6), ("mse", None), ("gaussian_nll", None)])
def test_the_loss_says_what_whole_numbers_are(loss, classes):
    found = read("x,y\n" + "".join(f"{n},{3 + n % 6}\n" for n in range(30)), loss=loss)
    assert (found.classes and len(found.classes)) == classes


def test_scales_are_learnt_from_the_training_rows():
    found = read("x,c,y\n1,a,1.5\n3,a,2.5\n10,b,3.5\n30,b,5.5\n1000,b,9\n")
    fold = found.learn(np.array([0, 1]))
    assert fold.table["features"] == [{"name": "x", "center": 2, "scale": 1}, {"name": "c", "categories": ["a"]}]
    assert (fold.center, fold.scale) == (2, 0.5)
    robust = learnt(read(None, scaling="robust")).train.tensors[0][:, 0]
    assert robust.tolist() == pytest.approx(3 * np.arcsinh((np.array([1, 3, 10, 30, 1000]) - 10) / 27 / 3))


def test_a_far_blank_cell_costs_nothing():
    book = workbook([["x", "y"], [1, 1.5], [2, 2.5]])
    book.active["XFD1048576"] = " "
    book.save("t.xlsx")
    assert read(None, "t.xlsx").sheet.frame.shape == (2, 2)


def test_input_past_a_limit_is_refused_before_its_cells_are_read(monkeypatch):
    pd.DataFrame({"x": range(100), "y": 1.5}).to_parquet("t.parquet")
    monkeypatch.setattr(parquet.ParquetFile, "read", None)
    monkeypatch.setattr("orchestrator.data.delimited.from_bytes", None)
    with refused("more columns than the limit of 10,000"):
        read(("1," * 10_000 + "y\n") * 3)
    with open("large.csv", "wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with refused("limit of 4 GB"):
        read(None, "large.csv")
    for limit, message in (("MAX_VALUES", "more cells than the limit"), ("MAX_ROWS", "more rows than the limit")):
        monkeypatch.setattr(limits, limit, 99)
        for content, name in ((None, "t.parquet"), ("x,y\n" + "1,2\n" * 100, "t.csv")):
            with refused(message):
                read(content, name)
    with zipfile.ZipFile("t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", " " * 100)
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 99)
    with refused("Unpacked, t.xlsx is larger than the limit"):
        read(None, "t.xlsx")


def test_encoded_rows_keep_their_bits():
    """A resumed run compares digests of them, so this is NumPy's arithmetic, in float64 and in this order."""
    random = np.random.default_rng(0)
    moments, x = random.integers(-9000 * 24, 20_000 * 24, 20_000) / 24, random.standard_cauchy(20_000)
    moments[0] = x[1] = np.nan
    learnt = [{"name": "x", "squash": 3.0, "center": 0.1, "scale": 1.7}]
    expected = [3.0 * np.arcsinh((x - 0.1) / 1.7 / 3.0)]
    parts = {"weekend": (moments + 3) % 7 >= 5, "time": moments}
    for cycle, period in (("year", 365.2425), ("week", 7), ("day", 1)):
        parts |= {f"{cycle}_{wave}": getattr(np, wave)(2 * np.pi * moments / period) for wave in ("sin", "cos")}
    learnt += [{"name": "at", "date": part, "center": 0.0, "scale": 1.0} for part in parts]
    found = features.encode(learnt, {"x": x, "at": Dates(moments, None)}, np.arange(20_000))
    expected = np.nan_to_num(np.column_stack([*expected, *parts.values()])).astype(np.float32)
    assert found.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("cell", ["03/15/55", "15.03.55", "15-Mar-55 10:30"])
def test_the_century_of_a_two_digit_year_is_said(cell):
    found = column(["1990-01-01", cell])
    assert f"Row 3, column 'x' of t.csv, is {cell!r}. Such two-digit years are read as 1969 to 2068" in notes(found)
    assert int(found.values["x"].days[1]) == days("2055-03-15")[0]
    assert "two-digit" in "".join(table.encode("t.csv", learnt(found).facts).notes)
    assert "two-digit" not in notes(column(["1990-01-01", "03/15/1955"]))


@pytest.mark.parametrize("names", [[140, 141, 143], [7, 2, 2.1], ["Mazda RX4", "Valiant", "Fiat 128"]])
@pytest.mark.parametrize("more", [0, 3])
def test_any_row_names_of_r(names, more):
    header = "".join(f'"c{n}",' for n in range(more)) + '"x","y"\n'
    found = read(header + "".join(f'"{name}",{"0," * more}{n + 5},{n}.5\n' for n, name in enumerate(names)))
    assert list(found.values["x"]) == [5, 6, 7] and "R's row names" in notes(found)
    with refused("no name in the header"):
        read('"a","b","x","y"\n' + "1,2,3,4,5\n" * 3)
