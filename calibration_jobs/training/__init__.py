"""Training of torch networks. Its modules import torch, but for `settings` and `history`."""
