"""Put a snapshot back, into the same objects or into new ones, and have the next fit continue from it."""
