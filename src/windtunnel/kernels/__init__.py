"""Triton kernels for what surrounds the convolutions, each beside its plain PyTorch reference."""
