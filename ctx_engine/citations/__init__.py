"""Parses an answer's citations and quotes, and verifies them against the request's documents."""
