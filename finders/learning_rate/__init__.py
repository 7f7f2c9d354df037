"""The learning-rate finder. `search`, `sweep` and `rules` are pure: they are handed a function that trains."""
