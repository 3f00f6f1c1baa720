"""The registered builders, and the detector as it is trained."""
