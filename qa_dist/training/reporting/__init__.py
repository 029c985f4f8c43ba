"""Report a run's progress: its metrics, its log and its trackers."""
