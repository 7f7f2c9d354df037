"""The batch-size finder. `search`, `modes`, `quality` and `speed` are pure: they are handed a function that trains."""
