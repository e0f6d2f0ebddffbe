"""What jobs share before and around their work: settings, flags, inputs, measuring and the run folder."""
