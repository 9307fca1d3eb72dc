"""From a table to tensors. Everything is learnt from the training rows, and stored so that prediction repeats it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils.data import TensorDataset

from orchestrator.data import features, kinds, parsing, sheets, stored, targets
from orchestrator.data.config import DataConfig
from orchestrator.data.kinds import Kind
from orchestrator.data.problems import Problems
from orchestrator.data.rows import Data, DatasetInfo, Rows, split
from orchestrator.data.sheets import Sheet
from orchestrator.data.stored import encode
from orchestrator.errors import InputError

__all__ = ["Table", "encode", "load", "read"]


@dataclass
class Table:
    """A table that is read and parsed once, to learn a preprocessing from any of its rows.

    Rows are given as arrays of positions, from 0 to `len(table)`. Those with no target are not among them.
    """

    config: DataConfig
    sheet: Sheet
    target: str
    route: str | None = None
    classes: list[str] | None = None
    kinds: dict[str, Kind] = field(default_factory=dict)  # of the columns that may become features
    values: dict[str, Any] = field(default_factory=dict)  # of those, the target and the route
    test: tuple[Sheet, dict[str, Any]] | None = None  # data.test_path's sheet and values

    def __len__(self) -> int:
        return len(self.sheet.frame)

    @property
    def strata(self) -> np.ndarray | None:
        """Each row's class, or None for regression."""
        if self.classes is None:
            return None
        return parsing.known(self.sheet, self.target, self.values[self.target], self.classes, "class")

    def split(self, repeat: int) -> list[np.ndarray]:
        """The training, validation and test rows."""
        classes = self.strata if self.config.folds > 1 else None
        return split(len(self), self.config, repeat, with_test=self.test is None, classes=classes)

    def learn(self, train: np.ndarray, like: DatasetInfo | None = None) -> DatasetInfo:
        """With `like`, its columns, categories and labels are kept, and only centres and scales are learnt."""
        if like is None:
            facts = self._layout(train)
        else:
            assert like.table is not None
            learnt = [features.rescaled(one, self.values[one["name"]], train) for one in like.table["features"]]
            facts = replace(like, table=like.table | {"features": learnt})
        if self.classes is not None:
            return facts
        known = self.values[self.target][train]
        return replace(facts, center=float(known.mean()), scale=float(known.std()) or 1.0)

    def _layout(self, train: np.ndarray) -> DatasetInfo:
        robust = self.config.scaling == "robust"
        learnt = [one for name in self.kinds for one in features.learn(name, self.values[name], train, robust)]
        if not learnt:
            raise InputError(
                f"{self.sheet.path} has no usable column beside the target {self.target!r}: the others are ignored, "
                "empty, or text that hardly ever repeats."
            )
        width = sum(map(features.width, learnt))
        features.require_values(len(self), width)
        labels = targets.names(self.sheet.column(self.route), self.values[self.route], train) if self.route else None
        task, outputs = ("classification", len(self.classes)) if self.classes else ("regression", 1)
        return DatasetInfo(task, outputs, [width], labels, self.classes, table=self.record(learnt))

    def record(self, learnt: list[features.Feature]) -> dict[str, Any]:
        """`facts.table`. How the file was written settles what a short file to predict for leaves in doubt."""
        sheet = self.sheet
        return {
            "features": learnt,
            "target": self.target,
            "route_by": self.route,
            "columns": list(sheet.frame.columns),
            "header": sheet.has_header,
            "encoding": sheet.encoding,
            "delimiter": sheet.delimiter,
            "decimal": sheet.decimal,
        }

    def rows(self, facts: DatasetInfo, positions: np.ndarray) -> Rows | None:
        return _rows(self.sheet, self.values, facts, positions)

    def data(
        self, train: np.ndarray, validation: np.ndarray, test: np.ndarray, like: DatasetInfo | None = None
    ) -> Data:
        """Learns from `train`. The test rows are data.test_path's, if there is one."""
        return self.encoded(self.learn(train, like), train, validation, test)

    def encoded(self, facts: DatasetInfo, train: np.ndarray, validation: np.ndarray, test: np.ndarray) -> Data:
        training, notes = self.rows(facts, train), self._notes(facts)
        assert training is not None
        if self.test is None:
            return Data(training, self.rows(facts, validation), self.rows(facts, test), facts, notes)
        sheet, values = self.test
        tested = _rows(sheet, values, facts, np.arange(len(sheet.frame)))
        return Data(training, self.rows(facts, validation), tested, facts, [*notes, str(sheet), *sheet.notes])

    def _notes(self, facts: DatasetInfo) -> list[str]:
        assert facts.table is not None
        used = {feature["name"]: stored.kind_of(feature) for feature in facts.table["features"]}
        text, dates = ([name for name in used if used[name] is kind] for kind in (Kind.TEXT, Kind.DATES))
        task = f"classification into {facts.outputs} classes" if facts.classes else "regression"
        summary = (
            f"Target {self.target!r}: {task} (data.task changes that). {len(used) - len(text) - len(dates)} numeric "
            f"columns; text columns: {text or 'none'}" + (f"; date columns: {dates}." if dates else ".")
        )
        notes = [str(self.sheet), summary, *self.sheet.notes]
        for name, kind in self.kinds.items():
            if name not in used:
                why = "it holds codes that" if kind is Kind.CODES else "it is empty, or its values"
                notes.append(f"Column {name!r} is left out: {why} hardly ever repeat.")
            elif kind in (Kind.CODES, Kind.FEW):
                notes.append(f"Column {name!r} is read as categories: it holds {kind.value}.")
            elif kind is Kind.DATES and (order := self.values[name].order):
                notes.append(f"Column {name!r} is read as dates with the {order.replace('_', ' ')}.")
        return notes


def _rows(sheet: Sheet, values: dict[str, Any], facts: DatasetInfo, positions: np.ndarray) -> Rows | None:
    if not len(positions):
        return None
    inputs = stored.inputs(sheet, values, facts, positions)
    return Rows(TensorDataset(*inputs, stored.targets(sheet, values, facts, positions)))


def load(
    config: DataConfig, repeat: int, labelled: bool | None, loss: str = "auto", facts: DatasetInfo | None = None
) -> Data:
    """One split of the table. With `facts`, a stored run's preprocessing is used and nothing is learnt."""
    table = read(config, labelled, loss, facts)
    train, validation, test = table.split(repeat)
    return table.encoded(facts or table.learn(train), train, validation, test)


def read(config: DataConfig, labelled: bool | None, loss: str = "auto", facts: DatasetInfo | None = None) -> Table:
    """Raises one InputError with every problem.

    `labelled` is whether the model takes a label, or None if that is not known. With `facts`, the columns are parsed
    as that run parsed them.
    """
    if not config.path or not config.target:
        raise InputError("data=table needs data.path=FILE and data.target=COLUMN.")
    if labelled and not config.route_by:
        raise InputError("model=routed needs data.route_by=COLUMN: the column whose value chooses each row's member.")
    problems = Problems()
    with problems.gathered():
        table = Table(config, sheets.read(config.path, config, problems, [config.target]), config.target)
        if facts is None:
            _parse(table, labelled, targets.task_asked(config.task, loss), problems)
        else:
            _parse_as(table, facts, problems)
        if config.test_path:
            table.test = _test_file(table, facts, problems)
    problems.check()
    return table


def _found(sheet: Sheet, names: list[Any], why: str, problems: Problems) -> list[str]:
    found = []
    for name in filter(None, names):
        with problems.gathered():
            found.append(sheet.find(name, why))
    return found


def _parse(table: Table, labelled: bool | None, task: str, problems: Problems) -> None:
    config, sheet = table.config, table.sheet
    categorical = set(_found(sheet, config.categorical, "named by data.categorical", problems))
    ignored = set(_found(sheet, config.ignore, "named by data.ignore", problems))
    table.route = next(iter(_found(sheet, [config.route_by], "named by data.route_by", problems)), None)
    target = next(iter(_found(sheet, [config.target], "the target", problems)), None)
    if target and table.route == target:
        problems.add(f"data.route_by and data.target are both column {target!r}: the label would give the answer away.")
        table.route = None
    if table.route and labelled is False:
        sheet.notes.append(
            f"This model takes no label, so {table.route!r} is an ordinary text column. model=routed routes by it."
        )
        categorical, table.route = categorical | {table.route}, None
    task = "classification" if target in categorical else task
    special = {table.route: Kind.TEXT} if table.route else {}
    if target:
        has_numbers = kinds.looks_numeric(sheet.column(target))
        parsing.drop_rows_without(sheet, target, not has_numbers, problems)
        special[target] = Kind.NUMBERS if task == "regression" or (task == "auto" and has_numbers) else Kind.TEXT
        table.target = target

    for name in sheet.frame.columns:
        if name.strip() and name not in (target, table.route) and name not in ignored:
            table.kinds[name] = Kind.TEXT if name in categorical else kinds.of(sheet.column(name))
    advice = dict.fromkeys(table.kinds, parsing.NOT_NUMERIC)
    advice[table.target] = "If they are classes, set data.task=classification, with loss=auto."
    table.values = parsing.parse(sheet, table.kinds | special, config, problems, advice)

    if table.route in table.values:
        with problems.gathered():
            parsing.require_all(sheet, table.route, table.values[table.route])
    if target is None or target not in table.values:
        return
    if special[target] is Kind.TEXT or (task == "auto" and targets.are_classes(table.values[target])):
        column = sheet.column(target)
        table.values[target] = column.categories
        table.classes = targets.classes(column, asked=config.task != "auto" or target in categorical)


def _parse_as(table: Table, facts: DatasetInfo, problems: Problems) -> None:
    assert facts.table is not None
    table.target, table.route, table.classes = facts.table["target"], facts.table["route_by"], facts.classes
    kind = Kind.TEXT if facts.classes else Kind.NUMBERS
    table.values = stored.parsed(table.sheet, facts.table, table.config, problems, kind)


def _test_file(table: Table, facts: DatasetInfo | None, problems: Problems) -> tuple[Sheet, dict[str, Any]]:
    """It needs the columns that can become features; an id that is left out may be absent."""
    everything = np.arange(len(table))
    usable = [
        feature
        for name in table.kinds
        if name in table.values
        for feature in features.learn(name, table.values[name], everything, robust=False)
    ]
    record = facts.table if facts and facts.table else table.record(usable)
    sheet = stored.opened(str(table.config.test_path), record, table.config, problems)
    kind = Kind.TEXT if table.classes else Kind.NUMBERS
    return sheet, stored.parsed(sheet, record, table.config, problems, kind if table.target in table.values else None)
