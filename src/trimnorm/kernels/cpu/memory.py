import torch

empty_like = torch.empty_like
