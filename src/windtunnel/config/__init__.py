"""Parameters, configs and the messages for getting them wrong."""
