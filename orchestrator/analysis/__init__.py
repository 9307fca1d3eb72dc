"""What members are made of, whether they look alike, and whether they have changed."""
