"""What happens between steps, one hook a file. `fit` lists them in order."""
