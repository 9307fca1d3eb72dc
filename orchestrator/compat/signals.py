"""A signal's handler. `signal.getsignal` tries to turn it into an enum, which takes microseconds in every step."""

from orchestrator.compat.lookup import private

handler_of = private("_signal:getsignal")
