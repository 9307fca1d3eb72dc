"""One training job: its state, batches, step, loop and results."""
