"""Runs in vLLM's worker processes."""
