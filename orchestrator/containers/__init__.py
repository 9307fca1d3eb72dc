"""The containers, their reference loops and the Execution interface."""
