"""The effective-context grid: tasks inserted in the user's corpus, and scored at each length and depth."""
