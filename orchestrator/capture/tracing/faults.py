"""Bad input that a replay finds on the device, such as a label out of range, where nothing can raise."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from orchestrator.base.cache import BoundedCache
from orchestrator.errors import InputError

# The flag is copied to the host every so many replays, and read when the next copy is due. By then it has arrived,
# unless the host is that far ahead, so the device never runs out of work.
_REPLAYS_BETWEEN_COPIES = 8
Site = tuple[Callable[[Tensor], None], Tensor]  # what raises for bad values, and the values that it last saw


class Faults:
    """One flag for each captured function. Once it is down, `orc.optimizer` steps nothing until it is reported."""

    def __init__(self) -> None:
        self._healthy: Tensor | None = None
        self._evidence = BoundedCache[tuple[int, torch.Size, torch.dtype], Tensor](256)
        self._open: dict[int, Sequence[Site]] = {}  # the sites of the recordings that ran since errors were last raised
        self._replays = 0
        self._copy: tuple[Tensor, torch.cuda.Event] | None = None  # of the flag, and when it will have arrived

    def defers(self, device: torch.device) -> bool:
        return device.type != "cpu" and (self._healthy is None or self._healthy.device == device)

    def place_for(self, site: int, values: Tensor) -> tuple[Tensor, Tensor]:
        """The flag, and where to keep the values for the report. Both keep their addresses from call to call."""
        key = site, values.shape, values.dtype
        with torch.inference_mode(False):
            if self._healthy is None:
                self._healthy = torch.ones((), dtype=torch.bool, device=values.device)
            if key not in self._evidence:
                self._evidence[key] = values.clone()
        return self._healthy, self._evidence[key]

    def replaying(self, sites: Sequence[Site]) -> None:
        self._replays += 1
        if self._replays % _REPLAYS_BETWEEN_COPIES == 0 and self._was_down():
            self.raise_deferred()
        self._open[id(sites)] = sites

    def _was_down(self) -> bool:
        """As of the latest copy. This starts the next one."""
        assert self._healthy is not None
        earlier, stream = self._copy, torch.cuda.current_stream(self._healthy.device)
        self._copy = self._healthy.to("cpu", non_blocking=True), stream.record_event()
        if earlier is None:
            return False
        flag, arrived = earlier
        if not arrived.query():
            arrived.synchronize()
        return not flag

    def raise_deferred(self, keep_open: bool = False) -> None:
        """Raise what a replay could not."""
        if not self._open:
            return
        sites = [site for own in self._open.values() for site in own]
        if not keep_open:
            self._open, self._replays, self._copy = {}, 0, None
        assert self._healthy is not None
        if self._healthy.item():
            return
        self._healthy.fill_(True)
        try:
            for report, evidence in sites:
                report(evidence)
        except Exception as error:
            error.add_note(
                f"This was in one of the last {2 * _REPLAYS_BETWEEN_COPIES} calls of a captured step, or in this scan. "
                "No weight has changed from that call on."
            )
            raise
        finally:
            for _, evidence in sites:
                evidence.zero_()
        raise InputError("A replayed step was given a label or an index out of range. No weight has changed since.")
