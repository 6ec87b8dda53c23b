"""The public Python API, and the pipeline that it shares with the server."""
