"""The files that a run stores, and loading a trained model from them."""
