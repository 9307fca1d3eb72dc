"""Deciding where members run, and running them there."""
