"""The back end "roundel" of `torch.distributed`. Importing this registers it."""

import torch

if torch.distributed.is_available():
    from roundel.torch.c10d import registration

    registration.register()
