"""Training of torch networks. Most of its modules import torch."""
