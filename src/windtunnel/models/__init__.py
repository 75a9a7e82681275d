"""Plain modules and their builders. They know nothing of speed switches."""
