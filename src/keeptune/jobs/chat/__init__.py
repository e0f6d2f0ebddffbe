"""`chat`: talking to a tuned model, beside the one that it started from."""
