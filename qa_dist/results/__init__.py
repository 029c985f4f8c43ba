"""What finished runs show: the leaderboard, effects and comparisons, and their formats."""
