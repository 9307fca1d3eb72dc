"""Messages with tensors between the coordinator and a worker."""
