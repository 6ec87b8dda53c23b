"""The logic of the commands that are not part of the serving path."""
