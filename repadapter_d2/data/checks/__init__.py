"""Repair what has one meaning and refuse the rest, whatever format it came from."""
