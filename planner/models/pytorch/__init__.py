"""PyTorch models, through `torch.export`. Only `sources` may be imported without torch."""
