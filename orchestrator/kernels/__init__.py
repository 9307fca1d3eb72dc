"""The ways to compute a group."""
