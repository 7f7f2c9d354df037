"""The object graph: an undo log for this process, and portable nodes for any other."""
