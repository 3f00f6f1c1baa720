"""Deployment formats, one file each. Each is checked against the model before it is written."""
