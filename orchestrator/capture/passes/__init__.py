"""Passes over a trace: merging, compiling, and dividing it among graphs and streams."""
