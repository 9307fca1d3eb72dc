"""From a table to tensors.

`read` parses a training file, and a `Table` learns a preprocessing from its training rows alone. That is stored with
the run as `facts.table`, by which a test file, a file to predict for or a DataFrame is then parsed and encoded.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from orchestrator.data import cells, features, limits, parsing, report, sheets, splits
from orchestrator.data.cells import Categories
from orchestrator.data.config import DataConfig
from orchestrator.data.features import Feature
from orchestrator.data.parsing import Kind, kind_of
from orchestrator.data.rows import Data, DatasetInfo, Rows, parsed_tables, split
from orchestrator.data.sheets import Problems, Sheet
from orchestrator.errors import InputError

_FEW_WHOLE_NUMBERS = 10  # a numeric target with no more values than this holds classes
_TASK_OF_LOSS = {"mse": "regression", "gaussian_nll": "regression", "cross_entropy": "classification"}

_UNSEEN = " predict.unseen_labels=missing leaves such rows without a prediction."


@dataclass
class Table:
    """A sheet with the values of its columns, parsed once, to learn a preprocessing from any of its rows.

    Columns go by the training file's names for them. Rows are given as arrays of positions, from 0 to its length.
    """

    sheet: Sheet
    config: DataConfig
    values: dict[str, Any]
    targets: list[str]
    route: str | None
    kinds: dict[str, Kind] = field(default_factory=dict)  # of the columns that may become features
    embeds: bool = False  # can the model embed a column with many categories?
    classes: list[str] | None = None
    test: "Table | None" = None  # data.test_path's
    split_keys: np.ndarray | None = None  # each row's time or group

    def __len__(self) -> int:
        return len(self.sheet.frame)

    @property
    def truth(self) -> Any:
        """The target's values. Several targets give rows x targets."""
        columns = [self.values[name] for name in self.targets]
        return np.column_stack(columns) if len(columns) > 1 else columns[0]

    def inputs(self, facts: DatasetInfo, rows: np.ndarray, any_label: bool = False, remedy: str = "") -> list[Tensor]:
        assert facts.table is not None
        x = features.encode(facts.table["features"], self.values, rows)
        if self.route is None or facts.labels is None:
            return [x]
        found = self.values[self.route]
        if any_label:
            labels = parsing.lookup(found, facts.labels)[found.codes]
        else:
            labels = parsing.places(found, facts.labels, "label", remedy)
        return [x, torch.from_numpy(labels[rows])]

    def rows(self, facts: DatasetInfo, rows: np.ndarray) -> Rows | None:
        if not len(rows):
            return None
        inputs = self.inputs(facts, rows)
        if facts.classes is None:
            targets = torch.from_numpy((self.truth[rows] - facts.center) / facts.scale).float()
        else:
            targets = torch.from_numpy(parsing.places(self.truth, facts.classes, "class")[rows])
        return Rows(TensorDataset(*inputs, targets))

    def split(self, repeat: int) -> list[np.ndarray]:
        """The training, validation and test rows."""
        if self.split_keys is not None:
            divide = splits.by_time if self.config.split_by_time else splits.by_group
            return divide(self.split_keys, self.config, repeat, self.test is None)
        classes = parsing.places(self.truth, self.classes, "class") if self.classes and self.config.folds > 1 else None
        return split(len(self), self.config, repeat, self.test is None, classes)

    def usable(self, rows: np.ndarray) -> list[Feature]:
        return [
            feature | ({"duration": True} if kind is Kind.DURATIONS else {})
            for name, kind in self.kinds.items()
            if name in self.values
            for feature in features.learn(name, self.values[name], rows, self.config, self.embeds)
        ]

    def learn(self, train: np.ndarray) -> DatasetInfo:
        learnt = self.usable(train)
        if not learnt:
            raise InputError(
                f"{self.sheet.path} has no usable column beside the target {self.targets[0]!r}: the others are "
                "ignored, empty, or text that hardly ever repeats."
            )
        width = features.input_count(learnt, len(self))
        record, labels = self.record(learnt), None
        if self.route:
            found = self.values[self.route]
            labels = _names(found, train)
            record["written_labels"] = features.unusual_spellings(found, list(found.keys))
        if self.classes:
            return DatasetInfo("classification", len(self.classes), [width], labels, self.classes, table=record)
        known = self.truth[train]
        spread = known.std(axis=0)
        center, scale = known.mean(axis=0).tolist(), np.where(spread, spread, 1.0).tolist()
        return DatasetInfo("regression", len(self.targets), [width], labels, None, center, scale, record)

    def record(self, learnt: list[Feature]) -> dict[str, Any]:
        """`facts.table`. How the file was written settles what a short file to predict for leaves in doubt."""
        sheet = self.sheet
        return {
            "features": learnt,
            "target": self.targets[0],
            "route_by": self.route,
            "columns": list(sheet.frame.columns),
            "header": sheet.has_header,
            "encoding": sheet.encoding,
            "delimiter": sheet.delimiter,
            "decimal": sheet.decimal,
            "targets": self.targets if len(self.targets) > 1 else [],
            "class_values": self.classes and _class_values(sheet, self.targets[0], self.classes),
        }

    def data(
        self, train: np.ndarray, validation: np.ndarray, test: np.ndarray, facts: DatasetInfo | None = None
    ) -> Data:
        """Without `facts`, they are learnt from `train`. The test rows are data.test_path's, if there is one."""
        facts = facts or self.learn(train)
        training, notes = self.rows(facts, train), self._notes(facts, train, test)
        assert training is not None
        if self.test is not None:
            test = np.arange(len(self.test))
            notes += [str(self.test.sheet), *self.test.sheet.notes]
        return Data(training, self.rows(facts, validation), (self.test or self).rows(facts, test), facts, notes)

    def _notes(self, facts: DatasetInfo, train: np.ndarray, test: np.ndarray) -> list[str]:
        assert facts.table is not None
        learnt, config = facts.table["features"], self.config
        task = f"classification into {facts.outputs} classes" if facts.classes else "regression"
        named = facts.target_names or self.targets[0]
        summary = f"Target {named!r}: {task} (data.task changes that). The other columns became:"
        target = features.as_array(self.values[self.targets[0]])
        notes = [str(self.sheet), summary, *report.columns(learnt), *self.sheet.notes]
        notes += report.remarks(self.kinds, self.values, learnt, target, train)
        notes += report.unlearnt(self.values, learnt, train)
        dated = [feature["name"] for feature in learnt if "date" in feature]
        if config.split_by_group:
            notes.append(f"Whole groups of {config.split_by_group!r} are held out, so that column is no input.")
        elif dated and len(test) and not config.split_by_time:
            notes.append(
                f"The test rows are drawn at random. To test a forecast, name {dated[0]!r} in data.split_by_time."
            )
        return notes


def load(
    config: DataConfig,
    repeat: int,
    labelled: bool | None,
    loss: str = "auto",
    facts: DatasetInfo | None = None,
    frame: pd.DataFrame | None = None,
) -> Data:
    """One split of the table. With `facts`, a stored run's preprocessing is used and nothing is learnt."""
    # A file is read once: a command chooses its defaults from it, and a search divides it again for each fold.
    files = [Path(name).expanduser() for name in (config.path, config.test_path) if name]
    stamps = [(file.resolve(), file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.is_file()]
    key = repr((replace(config, folds=1, validation_fraction=0.0, scaling="robust"), labelled, facts, stamps))
    table = parsed_tables.get((key, loss)) if frame is None else read(config, labelled, loss, facts, frame)
    if table is None:
        parsed_tables.clear()
        table = read(config, labelled, loss, facts)
        parsed_tables[key, loss] = parsed_tables[key, "cross_entropy" if table.classes else "mse"] = table
    table = replace(table, config=config)
    train, validation, test = table.split(repeat)
    return table.data(train, validation, test, facts)


def read(
    config: DataConfig,
    labelled: bool | None,
    loss: str = "auto",
    facts: DatasetInfo | None = None,
    frame: pd.DataFrame | None = None,
) -> Table:
    """Raises one InputError with every problem.

    `labelled` is whether the model takes a label, or None for a model of the user's own. With `facts`, the columns are
    parsed as that run parsed them. `frame` stands in for the file at data.path.
    """
    if not config.target or (frame is None and not config.path):
        raise InputError("data=table needs data.path=FILE and data.target=COLUMN.")
    if labelled and not config.route_by:
        raise InputError("model=routed needs data.route_by=COLUMN: the column whose value chooses each row's member.")
    problems = Problems()
    with problems.gathered():
        names = _listed(config.target)
        if frame is None:
            sheet = sheets.read(str(config.path), config, problems, names)
        else:
            sheet = sheets.from_frame(frame, problems)
        if facts and facts.table:
            table = _parsed_as(sheet, facts.table, config, Kind.TEXT if facts.classes else Kind.NUMBERS)
            table.classes = facts.classes
        else:
            task = _TASK_OF_LOSS.get(loss, "auto") if config.task == "auto" else config.task
            table = _parsed(sheet, [config.target] if config.target in sheet.frame else names, config, labelled, task)
        if config.test_path:
            # It needs the columns that can become features; an id that is left out may be absent.
            record = (facts and facts.table) or table.record(table.usable(np.arange(len(table))))
            tested = _opened_as(config.test_path, record, config, problems)
            target = Kind.TEXT if table.classes else Kind.NUMBERS
            table.test = _parsed_as(tested, record, config, target if table.targets[0] in table.values else None)
        if by := config.split_by_time or config.split_by_group:
            _split_by(table, sheet.find(by, "by which the rows are split"))
    problems.check()
    return table


def _split_by(table: Table, name: str) -> None:
    config = table.config
    table.split_keys = splits.keys(table.sheet, name, config)
    if table.test is not None:
        splits.require_apart(table.sheet, table.test.sheet, name, config)
    if config.split_by_group and name in table.targets and table.classes:
        raise InputError(f"data.split_by_group names the target {name!r}, so no test class would be trained on.")
    if config.split_by_group and name == table.route:
        raise InputError(
            f"data.route_by and data.split_by_group are both {name!r}, so no test row would have a member."
        )


def _parsed(sheet: Sheet, names: list[str], config: DataConfig, labelled: bool | None, task: str) -> Table:
    """A training file, whose targets are `names`. It may lack columns if the sheet has problems."""
    categorical = set(sheet.find_all(config.categorical, "named by data.categorical"))
    ignored = set(sheet.find_all(config.ignore, "named by data.ignore"))
    route = next(iter(sheet.find_all([config.route_by], "named by data.route_by")), None)
    if config.split_by_group:
        with suppress(InputError):  # `read` reports it
            ignored.add(sheet.find(config.split_by_group, ""))
    targets = sheet.find_all(names, "the target")
    if categorical & set(targets):
        task = "classification"
    if len(names) > 1:
        if task == "classification" or len(set(targets)) < len(targets):
            raise InputError(
                "A list of targets must be different columns of numbers. For classes, train a run for each."
            )
        task = "regression"
    if route in targets:
        sheet.problems.add(
            f"data.route_by and data.target are both column {route!r}: the label would give the answer away."
        )
        route = None
    if route and labelled is False:
        sheet.notes.append(
            f"This model takes no label, so {route!r} is an ordinary text column. model=routed routes by it."
        )
        categorical, route = categorical | {route}, None
    special = {route: Kind.TEXT} if route else {}
    for name in targets:
        has_numbers = parsing.drop_rows_without(sheet, name)
        special[name] = Kind.NUMBERS if task == "regression" or (task == "auto" and has_numbers) else Kind.TEXT

    kinds = {
        name: Kind.TEXT if name in categorical else kind_of(sheet.column(name))
        for name in sheet.frame
        if name.strip() and name not in special and name not in ignored
    }
    advice = dict.fromkeys(kinds, parsing.NOT_NUMERIC)
    if len(names) == 1:
        advice |= dict.fromkeys(targets, "If they are classes, set data.task=classification, with loss=auto.")
    values = parsing.parse(sheet, kinds | special, config, advice)
    if route in values:
        with sheet.problems.gathered():
            parsing.require_all(values[route])

    table = Table(sheet, config, values, targets or names[:1], route, kinds, embeds=labelled is not None)
    target = table.targets[0]
    if target in values and (special[target] is Kind.TEXT or (task == "auto" and _are_classes(values[target]))):
        values[target] = sheet.column(target).categories
        table.classes = _classes(values[target], asked=config.task != "auto" or target in categorical)
    return table


def _listed(target: str) -> list[str]:
    """The columns that data.target names: one, or several as [a,b]. A name with a comma goes in quotes."""
    if not (target.startswith("[") and target.endswith("]")):
        return [target]
    names = [name.strip() for name in re.findall(r"""\s*(?:'[^']*'|"[^"]*"|[^,]+)""", target[1:-1])]
    return [name[1:-1] if name[0] == name[-1] in "'\"" else name for name in names if name] or [target]


def _are_classes(values: np.ndarray) -> bool:
    distinct = np.unique(values)
    return len(distinct) <= min(_FEW_WHOLE_NUMBERS, len(values) / 2) and not (distinct % 1).any()


def _names(found: Categories, rows: np.ndarray | slice = slice(None)) -> list[str]:
    """The distinct values of these rows, in order, each as it was first written."""
    codes = np.unique(found.codes[rows])
    codes = codes[codes >= 0]
    if len(codes) > limits.MAX_NAMES:
        raise InputError(
            f"Column {found.column.name!r} of {found.column.path} has {len(codes)} different values; the limit is "
            f"{limits.MAX_NAMES}. Is it an id?"
        )
    written = list(found.spellings[codes])
    if all(map(cells.is_number, written)):
        return sorted(written, key=lambda value: float(value.replace(",", ".")))
    return sorted(written, key=cells.plain)


def _classes(categories: Categories, asked: bool) -> list[str]:
    """`asked` is whether the user said that these are classes."""
    column, found = categories.column, _names(categories)
    if not asked and len(found) > max(_FEW_WHOLE_NUMBERS, len(column) / 2):
        raise InputError(
            f"The target, {column}, is text such as {found[0]!r} that hardly repeats: {len(found)} values in "
            f"{len(column)} rows. Write it as plain numbers, or set data.task=classification."
        )
    if len(found) < 2:
        raise InputError(f"The target, {column}, has fewer than two values, so there is nothing to learn.")
    return found


def _class_values(sheet: Sheet, target: str, classes: list[str]) -> list[Any] | None:
    """The classes as numbers or booleans, if that is how they are stored, or how a text file spells them all."""
    if sheet.encoding is None and len(sheet.column(target).text):
        return None
    try:
        values = [json.loads(name.lower().removeprefix("+")) for name in classes]
    except ValueError:  # a word, or a code such as 007
        return None
    is_plain = all(isinstance(value, int | float) and abs(value) < 2**63 for value in values)
    return values if is_plain and len(set(values)) == len(values) else None


@dataclass(frozen=True)
class Encoded:
    sheet: Sheet
    inputs: list[Tensor]  # B x features, and the labels if the model is routed
    notes: list[str]


def encode(
    source: str | Path | pd.DataFrame, facts: DatasetInfo, config: DataConfig | None = None, any_label: bool = False
) -> Encoded:
    """A run's inputs for every row of `source`, whose columns are matched by name. The target is not needed.

    With `any_label`, a row whose label the run does not know gets a negative one, and is not refused.
    """
    assert facts.table is not None
    config, problems = config or DataConfig(), Problems()
    with problems.gathered():
        sheet = _opened_as(source, facts.table, config, problems)
        parsed = _parsed_as(sheet, facts.table, config)
    problems.check()
    rows = np.arange(len(parsed))
    told = [] if isinstance(source, pd.DataFrame) else [str(sheet)]
    told += sheet.notes + report.unlearnt(parsed.values, facts.table["features"], rows)
    return Encoded(sheet, parsed.inputs(facts, rows, any_label, _UNSEEN), told)


def _opened_as(
    source: str | Path | pd.DataFrame, table: dict[str, Any], config: DataConfig, problems: Problems
) -> Sheet:
    names = list(dict.fromkeys(feature["name"] for feature in table["features"]))
    if isinstance(source, pd.DataFrame):
        sheet = sheets.from_frame(source, problems)
        sheet.has_header = set(names) <= set(sheet.frame.columns) or not isinstance(source.columns, pd.RangeIndex)
    else:
        encoding = table.get("encoding") or "utf-8"
        code_page = None if encoding.lower().startswith("utf") else encoding
        # A run that was trained with no header expects none, unless the file begins with the names that we gave.
        expects_none = config.header is None and table.get("header") is False
        sheet = sheets.read(
            source, replace(config, header=False) if expects_none else config, problems, names, code_page
        )
        if expects_none and set(names) <= set(map(str, sheet.frame.iloc[0])):
            sheet = sheets.read(source, config, problems, names, code_page)
    if not sheet.has_header and "columns" in table:
        _name_by_position(sheet, table)
    return sheet


def _name_by_position(sheet: Sheet, table: dict[str, Any]) -> None:
    names, count = table["columns"], sheet.frame.shape[1]
    wanted = _target_columns(table)
    if count == len(names) - len(wanted):
        names = [name for name in names if name not in wanted]
        sheet.notes.append(f"{sheet.path} has fewer columns than the training file, so it is taken to lack the target.")
    if count != len(names):
        raise InputError(
            f"{sheet.path} has no header and {count} columns, but the training file had {len(names)}. Give the same "
            "columns in the same order, with or without the target."
        )
    sheet.frame = sheet.frame.set_axis(names, axis=1)


def _target_columns(table: dict[str, Any]) -> list[str]:
    return table.get("targets") or [table["target"]]


def _kind_in_run(feature: Feature) -> Kind:
    for key, kind in (("duration", Kind.DURATIONS), ("categories", Kind.TEXT), ("date", Kind.DATES)):
        if key in feature:
            return kind
    return Kind.NUMBERS


def _parsed_as(sheet: Sheet, table: dict[str, Any], config: DataConfig, target: Kind | None = None) -> Table:
    """The columns that the run needs, by the run's names for them. With `target`, that column too."""
    wanted = {one["name"]: (_kind_in_run(one), "which the model was trained on") for one in table["features"]}
    if table["route_by"]:
        wanted[table["route_by"]] = Kind.TEXT, "which chooses the member"
    if target:
        wanted |= dict.fromkeys(_target_columns(table), (target, "the target"))
    found, kinds = {}, {}
    for name, (kind, why) in wanted.items():
        with sheet.problems.gathered():
            own = found[name] = sheet.find(name, why)
            kinds[own] = kind
            if name in _target_columns(table):
                parsing.drop_rows_without(sheet, own)
    renamed = [feature | {"name": found.get(feature["name"])} for feature in table["features"]]
    values = parsing.parse(sheet, kinds, config, stored=table | {"features": renamed})
    by_our_names = {name: values[own] for name, own in found.items() if own in values}
    return Table(sheet, config, by_our_names, _target_columns(table), table["route_by"])
