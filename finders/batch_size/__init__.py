"""The batch-size finder. `search`, `modes`, `efficient` and `speed` are pure: they are handed what runs a trial."""
