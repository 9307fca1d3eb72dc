"""A run's checkpoints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.errors import StorageError
from orchestrator.jobs.runs import tensor_files


class Checkpoints:
    def __init__(self, run: Path, keep: int) -> None:
        self._folder, self._keep = run / "checkpoints", keep

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.glob("step-*.safetensors"), reverse=True)

    def last_step(self) -> int:
        numbers = [path.stem.removeprefix("step-") for path in self.paths()]
        return max((int(number) for number in numbers if number.isdigit()), default=0)

    def save(self, step: int, state: dict[str, Any]) -> None:
        tensor_files.save(self._folder / f"step-{step:012}.safetensors", state)
        for old in self.paths()[self._keep :]:
            old.unlink()

    def latest(self, say: Callable[[str], None]) -> dict[str, Any] | None:
        """The newest whole checkpoint. Damaged ones after it are named, and renamed out of the way."""
        paths = self.paths()
        for n, path in enumerate(paths):
            try:
                state = tensor_files.load(path)
            except ValueError as error:
                say(f"Checkpoint {path} is damaged ({error}). Trying the one before it.")
                continue
            for damaged in paths[:n]:
                damaged.rename(damaged.with_suffix(".damaged"))
            return state
        if paths:
            raise StorageError(
                f"Every checkpoint in {self._folder} is damaged. Restore one, or remove them all to start again."
            )
        return None
