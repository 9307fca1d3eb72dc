"""Giving up a batched call, so that it runs as the loop."""

from orchestrator.capture import trust


class Refusal(BaseException):
    """Not an Exception, so that the function's own `except` cannot swallow it. `reason` is worded to follow 'it'."""

    def __init__(self, reason: str, with_place: bool = True) -> None:
        self.reason = trust.with_place(reason) if with_place else reason
        super().__init__(self.reason)
