"""What `train` and `search` both do around their training: the run folder, its files, signals and restarts."""
