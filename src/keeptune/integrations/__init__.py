"""Protection and measuring inside the trainers of transformers and TRL."""
