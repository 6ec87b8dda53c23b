"""What a caller may send: documents, options, settings and files, and the error for bad input."""
