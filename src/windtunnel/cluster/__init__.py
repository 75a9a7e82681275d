"""Many machines: nodes that join a run, and Slurm."""
