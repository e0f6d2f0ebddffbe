"""`sweep`: methods compared on the user's data."""
