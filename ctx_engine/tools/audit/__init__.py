"""`ctx-engine audit`: what reuse does to the answers of a log, on a live server."""
