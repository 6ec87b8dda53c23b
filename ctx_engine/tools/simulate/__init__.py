"""Cache hits without a model: the real planner over a simulated block pool."""
