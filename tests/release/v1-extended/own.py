import torch
from torch import nn


class BatchRMS(nn.Module):
    def __init__(self, channels, momentum):
        super().__init__()
        self.momentum = momentum
        self.weight = nn.Parameter(torch.ones(channels, 1, 1))
        self.register_buffer("running_square", torch.ones(channels, 1, 1))

    def forward(self, x):
        square = self.running_square
        if self.training:
            square = x.square().mean((0, 2, 3)).view(-1, 1, 1)
            self.running_square.lerp_(square.detach(), self.momentum)
        return x * (square + 1e-5).rsqrt() * self.weight


def rms(stock, momentum):
    return BatchRMS(stock.num_features, momentum)


def confidence(outputs, targets):
    return outputs.softmax(1).gather(1, targets[:, None]).mean()
