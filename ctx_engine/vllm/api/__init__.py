"""Runs in vLLM's API process, or beside its offline `LLM`."""
