"""`ctx-engine probe` and `ctx-engine calibrate`."""
