"""Reading batches ahead in other processes, for a data set whose items are slow to make."""

import multiprocessing
import signal
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset

from orchestrator.errors import InputError

_BATCH_SECONDS = 600  # for one batch


class _Calls(Dataset):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __reduce__(self) -> tuple[Any, ...]:
        """Where processes are not forked, as on macOS and from Python 3.14, pickle alone could not send a closure."""
        return _from_cloudpickle, (cloudpickle.dumps(self._read),)

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._read(key)
        except InputError as error:  # DataLoader would put a traceback into its message
            return error


def _from_cloudpickle(read: bytes) -> _Calls:
    return _Calls(cloudpickle.loads(read))


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_signals(_: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process, and the run needs its loaders until it has a checkpoint."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def read_ahead(
    read: Callable[[Any], Any], keys: Sequence[Any], workers: int, pin: bool = False
) -> Generator[Any, None, None]:
    """`read(key)` for each key, in order, from `workers` processes, or from this one if that is 0."""
    if not workers or len(keys) < 2:
        yield from map(read, keys)
        return
    others = set(multiprocessing.active_children())
    with warnings.catch_warnings():
        # More loaders than cores is right for a data set that waits on a disk or a network.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Calls(read),
            batch_size=None,
            sampler=keys,
            num_workers=min(workers, len(keys)),
            collate_fn=_unchanged,
            pin_memory=pin,
            timeout=_BATCH_SECONDS,
            worker_init_fn=_ignore_signals,
            generator=torch.Generator(),  # or it draws from the global one, which dropout uses
        )
        batches = iter(loader)
    started = set(multiprocessing.active_children()) - others
    try:
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch
    except RuntimeError as error:
        if not str(error).startswith("DataLoader"):
            raise
        raise InputError(
            f"A loader process failed ({error}). If memory or /dev/shm ran out, lower data.workers; "
            "data.workers=0 reads in the run's own process."
        ) from error
    finally:
        del batches  # this asks the processes to end, and waits a few seconds for each
        for process in started:
            process.kill()
