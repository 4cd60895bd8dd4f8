"""The host for hand-written loops: plain PyTorch, Fabric and Accelerate."""
