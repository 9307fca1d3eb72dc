"""The `search` command: many configurations trained as the members of fused containers."""
