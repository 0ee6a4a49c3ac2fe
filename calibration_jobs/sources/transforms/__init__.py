"""Preprocessing from a torchvision or timm transform: read, and then checked on real images."""
