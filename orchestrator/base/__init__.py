"""Small tools that know nothing of members, recordings or workers."""
