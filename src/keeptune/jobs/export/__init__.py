"""`export`: a tuned model in the form that a server loads."""
