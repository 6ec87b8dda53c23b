"""From validated documents to prompt text, tokens and segments."""
