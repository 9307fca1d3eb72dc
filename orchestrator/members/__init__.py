"""What members are made of, and whether they look alike."""
