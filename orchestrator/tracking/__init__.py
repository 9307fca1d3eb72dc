"""A run's events, and the places they go."""
