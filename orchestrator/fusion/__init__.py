"""Members that look alike run as one batched computation."""
