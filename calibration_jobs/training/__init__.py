"""Training of torch networks. Its modules import torch."""
