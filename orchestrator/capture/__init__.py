"""`orc.capture`: recording a step once, and replaying it."""
