"""When the callbacks search inside a fit, and what they remember. The callbacks inherit these classes."""
