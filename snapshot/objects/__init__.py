"""Save any Python objects, as an undo log for this process or as nodes for any other. No Lightning, no storage."""
