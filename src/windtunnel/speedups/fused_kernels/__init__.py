"""The train.fused_kernels switch: it runs what surrounds a model's convolutions and matrix products in Triton kernels.

`switch.Fusion` is the entry point. `tracing` turns each module's forward pass into a torch.fx graph, each file of
`patterns` replaces one run of layers in it through the `editor`, and `checks` compares the result with PyTorch's own.
"""
