"""Decide once: only here is a config written to. What comes out is frozen."""
