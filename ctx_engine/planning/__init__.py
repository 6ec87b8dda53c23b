"""Decides document order, admission and eviction. vLLM's scheduler and `simulate` run this same code."""
