"""Planning, launching, storing and judging trials."""
