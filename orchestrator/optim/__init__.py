"""The optimiser and gradient clipping."""
