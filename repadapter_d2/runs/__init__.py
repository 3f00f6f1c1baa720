"""What a run stores, and opening it again."""
