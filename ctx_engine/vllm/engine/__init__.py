"""Runs in vLLM's engine process."""
