"""What runs inside a rank: the step, the loop and one module per speed switch."""
