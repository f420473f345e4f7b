"""RegNetY-800MF in fp16: grouped convolutions with squeeze and excitation."""

import torch
import torchvision


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.regnet_y_800mf().half().to(memory_format=torch.channels_last)
        self.eval()

    def forward(self, pixels):
        return self.net(pixels)


def get_inputs():
    return [torch.randn(12, 3, 224, 224, dtype=torch.float16).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return []
