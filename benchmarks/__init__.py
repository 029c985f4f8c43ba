"""Timings and calibration. docs/performance.md and docs/statistics.md hold the figures."""
