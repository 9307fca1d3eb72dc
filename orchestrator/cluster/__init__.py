"""Ray start-up, the actors, and the remote Execution."""
