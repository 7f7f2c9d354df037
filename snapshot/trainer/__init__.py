"""The snapshot of a Trainer: its records, and how it is captured, stored, read and compared."""
