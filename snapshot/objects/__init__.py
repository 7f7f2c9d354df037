"""Any Python objects: an undo log for this process, and portable nodes for any other. No Lightning, no storage."""
