"""The commands. `training`, `search` and `serving` are one room each, and the files here are what they share."""
