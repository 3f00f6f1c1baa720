"""Checks of labels and images in any format: repair what has one meaning, and refuse the rest."""
