"""A signal's handler. `signal.getsignal` tries to turn it into an enum, which takes microseconds in every step."""

import threading

from orchestrator.compat.lookup import private

handler_of = private("_signal:getsignal")

# Unlike `atexit`, it calls a function while that can still start a thread, and before Ray's own handler.
before_exit = threading._register_atexit  # type: ignore[attr-defined]
