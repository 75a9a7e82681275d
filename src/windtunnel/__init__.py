"""Windtunnel: which training speed-ups pay, and what they cost in accuracy."""
