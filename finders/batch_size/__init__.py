"""The batch-size finder. `search` is pure: it is handed the function that runs a size."""
