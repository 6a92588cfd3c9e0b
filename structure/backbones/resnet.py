"""ResNets (He et al., 2016), with the key names that published weights use."""

from pathlib import Path

from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d, pad, relu

from structure.backbones.deformable import deformable_conv, offset_conv
from structure.backbones.plain_layers import is_plain_conv, is_worth_rewriting
from structure.backbones.pretrained import load_weights


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """Return a convolution with no bias and Kaiming initialisation, padded to keep the size at stride 1."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    """Return a block's skip connection: the identity, or a 1 × 1 convolution if the shape changes."""
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


def as_cells(pixels: Tensor) -> Tensor:
    """Return (N, C, H, W) pixels as channels-last cells of 2 × 2, padded to a multiple of 8 channels."""
    count, channels, height, width = pixels.shape
    cells = (
        pixels.reshape(count, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 1, 3, 5).flatten(3)
    )
    return pad(cells, (0, -4 * channels % 8)).permute(0, 3, 1, 2)


def stem_on_cells(images: Tensor, stem: nn.Conv2d) -> Tensor:
    """Apply a 7 × 7 convolution of stride 2 and padding 3, as a 4 × 4 convolution on cells of 2 × 2 pixels.

    That is more arithmetic, but a GPU's tensor cores are much faster with a cell's 16 channels than with a
    pixel's three.
    """
    height, width = images.shape[-2:]
    # A row and a column of zeros make the kernel 8 × 8, so it starts four pixels before its centre.
    kernel = as_cells(pad(stem.weight, (1, 0, 1, 0)))
    return conv2d(as_cells(pad(images, (4, 2 + width % 2, 4, 2 + height % 2))), kernel, stem.bias)


class Block(nn.Module):
    """The base of both kinds of residual block, whose second convolution can be made deformable."""

    expansion: int
    conv2: nn.Conv2d
    conv2_offset: nn.Conv2d

    def make_deformable(self, strided_offsets: bool) -> None:
        """Make `conv2` deformable, by adding the layer that computes its offsets.

        With `strided_offsets`, that layer has the stride of `conv2`. Otherwise it has stride 1, as in DB (the
        DBNet authors' project).
        """
        self.conv2_offset = offset_conv(
            self.conv2.in_channels, self.conv2.stride[0] if strided_offsets else 1
        )

    def apply_conv2(self, x: Tensor) -> Tensor:
        """Apply `conv2`, as a deformable convolution if the block has a layer for its offsets."""
        if not hasattr(self, "conv2_offset"):
            return self.conv2(x)
        return deformable_conv(x, self.conv2_offset(x), self.conv2.weight, self.conv2.stride[0])


class BasicBlock(Block):
    """The residual block of ResNet-18 and ResNet-34, with two 3 × 3 convolutions."""

    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        """Build a residual block from `inputs` channels to `width` channels."""
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3), nn.BatchNorm2d(width)
        self.downsample = shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the two convolutions, and add the skip connection before the last ReLU."""
        y = relu(self.bn1(self.conv1(x)), inplace=True)
        return relu(self.bn2(self.apply_conv2(y)) + self.downsample(x), inplace=True)


class Bottleneck(Block):
    """The residual block of ResNet-50 and deeper, with a 3 × 3 convolution between two 1 × 1 convolutions."""

    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        """Build a residual block from `inputs` channels, through `width`, to `width` × `expansion`."""
        super().__init__()
        outputs = width * self.expansion
        self.conv1, self.bn1 = conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the three convolutions, and add the skip connection before the last ReLU."""
        y = relu(self.bn1(self.conv1(x)), inplace=True)
        y = relu(self.bn2(self.apply_conv2(y)), inplace=True)
        return relu(self.bn3(self.conv3(y)) + self.downsample(x), inplace=True)


class ResNet(nn.Module):
    """A ResNet without its classifier.

    Args:
        pretrained: Start from timm's ImageNet weights on the Hugging Face hub, or from this file.
    """

    block: type[BasicBlock | Bottleneck]
    depths: tuple[int, int, int, int]
    hub_name: str

    def __init__(self, pretrained: bool | Path = True) -> None:
        """Build the stem and four stages. `pretrained` is True for ImageNet weights, a file, or False."""
        super().__init__()
        self.pretrained = pretrained
        self.conv1, self.bn1 = conv(3, 64, 7, stride=2), nn.BatchNorm2d(64)
        self.channels = tuple(width * self.block.expansion for width in (64, 128, 256, 512))
        self.layer1, self.layer2, self.layer3, self.layer4 = map(self.make_stage, range(4))

    def make_stage(self, index: int) -> nn.Sequential:
        """Return the residual blocks of stage `index`, from 0 to 3. Stages 1 to 3 halve the resolution."""
        width = 64 * 2**index
        inputs = self.channels[index - 1] if index else 64
        first = self.block(inputs, width, stride=2 if index else 1)
        rest = [self.block(self.channels[index], width, stride=1) for _ in range(self.depths[index] - 1)]
        return nn.Sequential(first, *rest)

    def load_pretrained(self) -> None:
        """Load the weights that `pretrained` asks for. labrig calls this unless a checkpoint is loaded."""
        if not self.pretrained:
            return
        source = self.hub_name if self.pretrained is True else Path(self.pretrained)
        blocks = [module for module in self.modules() if isinstance(module, Block)]
        offset_layers = [block.conv2_offset for block in blocks if hasattr(block, "conv2_offset")]
        load_weights(self, source, optional=offset_layers)

    def make_deformable(self, strided_offsets: bool) -> None:
        """Make the second convolution deformable in each block of the last three stages.

        With `strided_offsets`, a strided block computes its sampling offsets at its own stride. Otherwise it
        computes them at stride 1, as DBNet's original code does.
        """
        for stage in (self.layer2, self.layer3, self.layer4):
            for block in stage:
                assert isinstance(block, Block)
                block.make_deformable(strided_offsets)

    def apply_stem(self, images: Tensor) -> Tensor:
        """Apply `conv1`, in the form that trains fastest on its device."""
        if self.training and is_plain_conv(self.conv1, nn.Conv2d, 7, 2, 3) and is_worth_rewriting(self.conv1):
            return stem_on_cells(images, self.conv1)
        return self.conv1(images)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at strides 4, 8, 16 and 32."""
        features = [max_pool2d(relu(self.bn1(self.apply_stem(images)), inplace=True), 3, stride=2, padding=1)]
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            features.append(stage(features[-1]))
        return features[1:]


class resnet18(ResNet):
    """ResNet-18, with features of 64, 128, 256 and 512 channels."""

    block, depths = BasicBlock, (2, 2, 2, 2)
    hub_name = "timm/resnet18.a1_in1k"


class resnet34(ResNet):
    """ResNet-34, with features of 64, 128, 256 and 512 channels."""

    block, depths = BasicBlock, (3, 4, 6, 3)
    hub_name = "timm/resnet34.a1_in1k"


class resnet50(ResNet):
    """ResNet-50, with features of 256, 512, 1024 and 2048 channels."""

    block, depths = Bottleneck, (3, 4, 6, 3)
    hub_name = "timm/resnet50.a1_in1k"


class resnet101(ResNet):
    """ResNet-101, with features of 256, 512, 1024 and 2048 channels."""

    block, depths = Bottleneck, (3, 4, 23, 3)
    hub_name = "timm/resnet101.a1_in1k"


class resnet152(ResNet):
    """ResNet-152, with features of 256, 512, 1024 and 2048 channels."""

    block, depths = Bottleneck, (3, 8, 36, 3)
    hub_name = "timm/resnet152.a1_in1k"


class deformable_resnet18(resnet18):
    """ResNet-18 with a deformable convolution in each block of its last three stages."""

    def __init__(self, pretrained: bool | Path = True) -> None:
        """Build ResNet-18, and make the convolutions `conv2` of its last three stages deformable."""
        super().__init__(pretrained)
        self.make_deformable(strided_offsets=True)


class deformable_resnet50(resnet50):
    """ResNet-50 with a deformable convolution in each block of its last three stages.

    Args:
        strided_offsets: Compute a strided block's offsets at that block's stride. DB (the DBNet authors'
            project) does not, so its offsets apply to the wrong pixels. DB's checkpoints need false, and true
            is better for new models.
    """

    def __init__(self, pretrained: bool | Path = True, strided_offsets: bool = False) -> None:
        """Build ResNet-50, and make the convolutions `conv2` of its last three stages deformable.

        `strided_offsets` computes a strided block's offsets at its stride. Checkpoints from DBNet's original
        code need false.
        """
        super().__init__(pretrained)
        self.make_deformable(strided_offsets)
