"""ResNet-34 as it is served: fp16, channels-last, eval mode."""

import torch
import torchvision


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.resnet34().half().to(memory_format=torch.channels_last)
        self.eval()

    def forward(self, pixels):
        return self.net(pixels)


def get_inputs():
    return [torch.randn(16, 3, 224, 224, dtype=torch.float16).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return []
