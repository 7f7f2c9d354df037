"""The learning-rate finder. `trials` and `sweep` are pure: they are handed a function that trains."""
