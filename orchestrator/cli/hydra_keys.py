"""Hydra's own `hydra.*` keys. The commands run their jobs themselves, so each key is made to work or is refused."""

from collections.abc import Mapping

from orchestrator.cli import grammar
from orchestrator.errors import InputError

_NO_LOGGING = ("default", "none", "disabled")
# Settings that ask for what the commands do anyway.
_AS_IT_IS = {
    "hydra/launcher": ("basic",),
    "hydra/sweeper": ("basic",),
    "hydra/job_logging": _NO_LOGGING,
    "hydra/hydra_logging": _NO_LOGGING,
    "hydra.job.chdir": ("false",),
    "hydra.output_subdir": ("null",),
    "hydra.verbose": ("false",),
}
_REASONS = {
    "launcher": "runs start one after another in this process, and `placement` spreads each over cores, GPUs or a "
    "cluster. To use a scheduler, submit one command for each run",
    "sweeper": "-m runs every combination of the values on the command line. To sample ranges, use `search`",
    "searchpath": "name the folder of your config files with --config-dir",
    "chdir": "a run stays in the working directory, so that relative paths hold, and writes to output_dir",
    "output_subdir": "a run's options are in its run.json",
}
COMPOSED = ("hydra.job.name", *grammar.FOLDERS)


def is_hydras(key: str) -> bool:
    return key.replace("/", ".").partition(".")[0] == "hydra"


def is_multirun(pairs: Mapping[str, str], flag: bool) -> bool:
    """`flag` is -m. Also refuses the keys that would have no effect."""
    mode = (grammar.unquoted(pairs.get("hydra.mode", "")) or "").upper()
    if mode not in ("", "RUN", "MULTIRUN"):
        raise InputError(f"hydra.mode must be RUN or MULTIRUN, but is {pairs['hydra.mode']!r}.")
    if flag and mode == "RUN":
        raise InputError("-m and hydra.mode=RUN contradict each other. Leave out one.")
    multirun = flag or mode == "MULTIRUN"
    for key in filter(is_hydras, pairs):
        if key not in (*COMPOSED, "hydra.mode") and pairs[key].lower() not in _AS_IT_IS.get(key, ()):
            reasons = [reason for word, reason in _REASONS.items() if word in key]
            usable = f"of Hydra's own keys, the commands use only hydra.mode, {', '.join(COMPOSED)}"
            raise InputError(f"{key}={pairs[key]} is not supported: {reasons[0] if reasons else usable}.")
    has_run, has_sweep = "hydra.run.dir" in pairs, any(key.startswith("hydra.sweep.") for key in pairs)
    if multirun and has_run and not has_sweep:
        raise InputError("hydra.run.dir is for a single run. With -m, use hydra.sweep.dir or output_dir.")
    if has_sweep and not has_run and not multirun:
        raise InputError("hydra.sweep.dir and hydra.sweep.subdir are for -m. Add it, or use hydra.run.dir.")
    if "output_dir" in pairs and ("hydra.sweep.dir" if multirun else "hydra.run.dir") in pairs:
        raise InputError("output_dir and Hydra's dir both name the run's folder. Leave out one.")
    return multirun
