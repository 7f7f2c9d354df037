"""Run steps on the user's Trainer, between a capture and a restore: fresh loops, silence, ranks in step, memory."""
