"""Replaying a trace, operator by operator or as CUDA graphs."""
