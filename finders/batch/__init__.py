"""The batch-size finder. `search` and `modes` are pure, and import no Lightning."""
