"""Making a trace: the operators of one real call, with its plain loops fused."""
