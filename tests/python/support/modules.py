"""Small helpers for the tests of attnd under PyTorch's tools."""

import torch


class Calling(torch.nn.Module):
    """A function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def random(*shapes):
    return [torch.randn(shape) for shape in shapes]


def with_gradients(function, *inputs):
    """The output, and for each floating input the gradient of the sum of the output's sines."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = function(*leaves)
    wanted = [x for x in leaves if x.requires_grad]
    return out.detach(), *torch.autograd.grad(out.sin().sum(), wanted, materialize_grads=True)
