"""From a table to tensors. Everything is learnt from the training rows, and stored so that prediction repeats it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils.data import TensorDataset

from orchestrator.data import features, kinds, parsing, report, sheets, splits, stored, targets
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
    several: list[str] = field(default_factory=list)  # the targets, if there is more than one
    split_keys: np.ndarray | None = None  # each row's time or group
    embeds: bool = False  # can the model embed a column with many categories?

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
        if self.split_keys is not None:
            divide = splits.by_time if self.config.split_by_time else splits.by_group
            return divide(self.split_keys, self.config, repeat, self.test is None)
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
        known = stored.target_values(self.values, facts.table or {})[train]
        spread = known.std(axis=0)
        return replace(facts, center=known.mean(axis=0).tolist(), scale=np.where(spread, spread, 1.0).tolist())

    def usable(self, rows: np.ndarray) -> list[features.Feature]:
        return [
            feature | ({"duration": True} if kind is Kind.DURATIONS else {})
            for name, kind in self.kinds.items()
            if name in self.values
            for feature in features.learn(name, self.values[name], rows, self.config.scaling == "robust", self.embeds)
        ]

    def _layout(self, train: np.ndarray) -> DatasetInfo:
        learnt = self.usable(train)
        if not learnt:
            raise InputError(
                f"{self.sheet.path} has no usable column beside the target {self.target!r}: the others are ignored, "
                "empty, or text that hardly ever repeats."
            )
        width = sum(map(features.width, learnt))
        features.require_values(len(self), width)
        labels = targets.names(self.sheet.column(self.route), self.values[self.route], train) if self.route else None
        task, outputs = (
            ("classification", len(self.classes)) if self.classes else ("regression", len(self.several) or 1)
        )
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
        } | ({"targets": self.several} if self.several else {})

    def rows(self, facts: DatasetInfo, positions: np.ndarray) -> Rows | None:
        return _rows(self.sheet, self.values, facts, positions)

    def data(
        self, train: np.ndarray, validation: np.ndarray, test: np.ndarray, like: DatasetInfo | None = None
    ) -> Data:
        """Learns from `train`. The test rows are data.test_path's, if there is one."""
        return self.encoded(self.learn(train, like), train, validation, test)

    def encoded(self, facts: DatasetInfo, train: np.ndarray, validation: np.ndarray, test: np.ndarray) -> Data:
        training, notes = self.rows(facts, train), self._notes(facts, train, test)
        assert training is not None
        if self.test is None:
            return Data(training, self.rows(facts, validation), self.rows(facts, test), facts, notes)
        sheet, values = self.test
        tested = _rows(sheet, values, facts, np.arange(len(sheet.frame)))
        return Data(training, self.rows(facts, validation), tested, facts, [*notes, str(sheet), *sheet.notes])

    def _notes(self, facts: DatasetInfo, train: np.ndarray, test: np.ndarray) -> list[str]:
        assert facts.table is not None
        learnt, config = facts.table["features"], self.config
        task = f"classification into {facts.outputs} classes" if facts.classes else "regression"
        summary = f"Target {self.several or self.target!r}: {task} (data.task changes that). The other columns became:"
        target = self.values[self.target] if self.classes is None else self.values[self.target].codes
        notes = [str(self.sheet), summary, *report.columns(learnt), *self.sheet.notes]
        notes += report.remarks(self.kinds, self.values, learnt, target, train)
        dated = [feature["name"] for feature in learnt if "date" in feature]
        if config.split_by_group:
            notes.append(f"Whole groups of {config.split_by_group!r} are held out, so that column is no input.")
        elif dated and len(test) and not config.split_by_time:
            notes.append(
                f"The test rows are drawn at random. To test a forecast, name {dated[0]!r} in data.split_by_time."
            )
        return notes


def _rows(sheet: Sheet, values: dict[str, Any], facts: DatasetInfo, positions: np.ndarray) -> Rows | None:
    if not len(positions):
        return None
    inputs = stored.inputs(sheet, values, facts, positions)
    return Rows(TensorDataset(*inputs, stored.targets(sheet, values, facts, positions)))


def load(
    config: DataConfig,
    repeat: int,
    labelled: bool | None,
    loss: str = "auto",
    facts: DatasetInfo | None = None,
    embeds: bool = False,
) -> Data:
    """One split of the table. With `facts`, a stored run's preprocessing is used and nothing is learnt."""
    table = replace(read(config, labelled, loss, facts), embeds=embeds)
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
        sheet = sheets.read(config.path, config, problems, names := targets.listed(config.target))
        names = [config.target] if config.target in sheet.frame.columns else names
        table = Table(config, sheet, names[0], several=names if len(names) > 1 else [])
        if facts is None:
            _parse(table, labelled, targets.task_asked(config.task, loss), problems)
        else:
            _parse_as(table, facts, problems)
        if config.test_path:
            table.test = _test_file(table, facts, problems)
        if by := config.split_by_time or config.split_by_group:
            _split_by(table, sheet.find(by, "by which the rows are split"), problems)
    problems.check()
    return table


def _split_by(table: Table, name: str, problems: Problems) -> None:
    table.split_keys = splits.keys(table.sheet, name, table.config, problems)
    if table.test is not None:
        splits.require_apart(table.sheet, table.test[0], name, table.config, problems)
    if table.config.split_by_group and name == table.target and table.classes:
        raise InputError(f"data.split_by_group names the target {name!r}, so no test class would be trained on.")
    if table.config.split_by_group and name == table.route:
        raise InputError(
            f"data.route_by and data.split_by_group are both {name!r}, so no test row would have a member."
        )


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
    ignored |= set(_found(sheet, [config.split_by_group], "by which the rows are split", Problems()))
    wanted = _found(sheet, table.several or [table.target], "the target", problems)
    target = next(iter(wanted), None)
    if table.several:
        if task == "classification" or categorical & set(wanted) or len(set(wanted)) < len(wanted):
            raise InputError(
                "A list of targets must be different columns of numbers. For classes, train a run for each."
            )
        task, table.several = "regression", wanted
    if table.route in wanted:
        problems.add(
            f"data.route_by and data.target are both column {table.route!r}: the label would give the answer away."
        )
        table.route = None
    if table.route and labelled is False:
        sheet.notes.append(
            f"This model takes no label, so {table.route!r} is an ordinary text column. model=routed routes by it."
        )
        categorical, table.route = categorical | {table.route}, None
    task = "classification" if target in categorical else task
    special = {table.route: Kind.TEXT} if table.route else {}
    for name in wanted:
        has_numbers = kinds.looks_numeric(sheet.column(name))
        parsing.drop_rows_without(sheet, name, not has_numbers, problems)
        special[name] = Kind.NUMBERS if task == "regression" or (task == "auto" and has_numbers) else Kind.TEXT
    table.target = target or table.target

    for name in sheet.frame.columns:
        if name.strip() and name not in (*wanted, table.route) and name not in ignored:
            # A model of the user's own has a fixed number of inputs, which counts times of day as categories.
            table.kinds[name] = Kind.TEXT if name in categorical else kinds.of(sheet.column(name), labelled is not None)
    advice = dict.fromkeys(table.kinds, parsing.NOT_NUMERIC)
    advice[table.target] = "" if table.several else "If they are classes, set data.task=classification, with loss=auto."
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
    table.several = facts.target_names
    kind = Kind.TEXT if facts.classes else Kind.NUMBERS
    table.values = stored.parsed(table.sheet, facts.table, table.config, problems, kind)


def _test_file(table: Table, facts: DatasetInfo | None, problems: Problems) -> tuple[Sheet, dict[str, Any]]:
    """It needs the columns that can become features; an id that is left out may be absent."""
    record = facts.table if facts and facts.table else table.record(table.usable(np.arange(len(table))))
    sheet = stored.opened(str(table.config.test_path), record, table.config, problems)
    kind = Kind.TEXT if table.classes else Kind.NUMBERS
    return sheet, stored.parsed(sheet, record, table.config, problems, kind if table.target in table.values else None)
