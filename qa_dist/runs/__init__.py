"""One run, without torch: its identity, schedule, directory and records."""
