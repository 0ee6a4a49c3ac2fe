"""Training of torch networks. Most of its modules import torch."""

from ...models.base.errors import require

require("torch", extra="torch", purpose="Training")
