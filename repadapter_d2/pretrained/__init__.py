"""Find the ResNet in a published weights file, and load it into a model."""
