"""What connects the coordinator to a worker: a control channel for messages, and a transport for a step's tensors."""
