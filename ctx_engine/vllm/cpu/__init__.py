"""Runs the official CUDA wheel on a CPU. The server, scheduler, block pool and runner stay vLLM's own."""
