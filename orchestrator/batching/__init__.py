"""`orc.for_each`: a function that is written for one member, run for all of them at once."""
