"""What depends on vLLM's version: the private names that we use, and how we patch them."""
