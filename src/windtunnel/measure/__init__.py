"""The machine, its sensors and the profiler."""
