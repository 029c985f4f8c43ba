"""Where runs execute: the schedulers, and the supervisor that each job starts."""
