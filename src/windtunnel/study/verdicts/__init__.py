"""From trial records to verdicts. docs/statistics.md gives the method."""
