"""Thin adapters. Each imports its framework, which ctx-engine does not install."""
