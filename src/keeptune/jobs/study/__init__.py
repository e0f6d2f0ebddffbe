"""`study`: resistance to forgetting across training stages."""
