"""The learning-rate finder. `evidence`, `sweep`, `trials` and `rules` are pure, and import no Lightning."""
