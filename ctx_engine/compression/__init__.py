"""Shortens documents: `units` says where text may be cut, scorers say what matters, and `selection` cuts."""
