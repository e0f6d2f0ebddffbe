"""Fine-tune a model without letting it forget, and see what any fine-tune forgot."""
