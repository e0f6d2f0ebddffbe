"""`check`: what a fine-tune learned and forgot."""
