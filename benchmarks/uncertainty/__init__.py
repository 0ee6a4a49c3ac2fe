"""Our head beside laplace-torch, netcal, pytorch-ood and TorchCP, on the same features."""
