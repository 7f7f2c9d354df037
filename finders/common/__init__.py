"""What every finder is made of: a request, checked options, the attribute to tune and a result."""
