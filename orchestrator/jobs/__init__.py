"""What the commands do: train, predict and compare."""
