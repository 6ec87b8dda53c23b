"""Attention probes, from the engine's raw reading to a reply, a calibration or a chart."""
