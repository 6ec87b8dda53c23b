"""Comparisons with stock vLLM and peers. docs/benchmarks.md says how to run them."""
