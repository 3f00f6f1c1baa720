"""Errors, files, logs, communication between ranks, seeds, signals and drawing."""
