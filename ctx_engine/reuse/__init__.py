"""Reuse strategies: what a prompt costs, and how it is computed."""
