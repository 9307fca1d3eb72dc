"""Hydra looks for plugins in this namespace, and takes only classes that are defined in it."""

from hydra.core.config_store import ConfigStore

from orchestrator.cli import launcher


class OrchestratorLauncher(launcher.SweepLauncher):
    pass


ConfigStore.instance().store("orchestrator", launcher.LauncherConfig, "hydra/launcher", provider="orchestrator")
