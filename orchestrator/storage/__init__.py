"""A group's weights and gradients in flat buffers."""
