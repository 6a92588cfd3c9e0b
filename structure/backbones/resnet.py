"""ResNets (He et al., 2016), with the key names that published weights use."""

import logging

from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

log = logging.getLogger("labrig")


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3), nn.BatchNorm2d(width)
        self.downsample = shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = relu(self.bn1(self.conv1(x)), inplace=True)
        return relu(self.bn2(self.conv2(y)) + self.downsample(x), inplace=True)


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = width * self.expansion
        self.conv1, self.bn1 = conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = relu(self.bn1(self.conv1(x)), inplace=True)
        y = relu(self.bn2(self.conv2(y)), inplace=True)
        return relu(self.bn3(self.conv3(y)) + self.downsample(x), inplace=True)


class ResNet(nn.Module):
    """A ResNet without its classifier.

    Args:
        pretrained: Ask for ImageNet weights. labrig does not fetch them yet, and warns.
    """

    block: type[BasicBlock | Bottleneck]
    depths: tuple[int, int, int, int]

    def __init__(self, pretrained: bool = True) -> None:
        super().__init__()
        if pretrained:
            log.warning(
                f"{type(self).__name__} starts from random weights: labrig does not fetch pretrained ones. "
                "Set `pretrained: false` to accept that."
            )
        self.conv1, self.bn1 = conv(3, 64, 7, stride=2), nn.BatchNorm2d(64)
        self.channels = tuple(width * self.block.expansion for width in (64, 128, 256, 512))
        self.layer1, self.layer2, self.layer3, self.layer4 = map(self.stage, range(4))

    def stage(self, index: int) -> nn.Sequential:
        width, inputs = 64 << index, self.channels[index - 1] if index else 64
        first = self.block(inputs, width, stride=2 if index else 1)
        rest = [self.block(self.channels[index], width, stride=1) for _ in range(self.depths[index] - 1)]
        return nn.Sequential(first, *rest)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [max_pool2d(relu(self.bn1(self.conv1(images)), inplace=True), 3, stride=2, padding=1)]
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            features.append(stage(features[-1]))
        return features[1:]


class resnet18(ResNet):
    """ResNet-18, with features of 64, 128, 256 and 512 channels."""

    block, depths = BasicBlock, (2, 2, 2, 2)


class resnet34(ResNet):
    """ResNet-34, with features of 64, 128, 256 and 512 channels."""

    block, depths = BasicBlock, (3, 4, 6, 3)


class resnet50(ResNet):
    """ResNet-50, with features of 256, 512, 1024 and 2048 channels."""

    block, depths = Bottleneck, (3, 4, 6, 3)


class resnet101(ResNet):
    """ResNet-101, with features of 256, 512, 1024 and 2048 channels."""

    block, depths = Bottleneck, (3, 4, 23, 3)


class resnet152(ResNet):
    """ResNet-152, with features of 256, 512, 1024 and 2048 channels."""

    block, depths = Bottleneck, (3, 8, 36, 3)
