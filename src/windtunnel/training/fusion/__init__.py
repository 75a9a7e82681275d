"""The train.fused_kernels switch. Importing it imports Triton."""
