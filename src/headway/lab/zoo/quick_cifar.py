"""Forms of VGG, ResNet and DenseNet that learn CIFAR in a few epochs, and on a CPU.

Each starts with a 2 × 2 convolution of stride 2, which leaves a quarter of the pixels.
"""

from torch import Tensor, nn

from headway.lab.zoo.models import DenseLayer, classifier, conv_norm


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.branch(x)
        return output


def _stem(width: int) -> nn.Module:
    convolution = nn.Conv2d(3, width, 2, stride=2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU())


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv_norm(inputs, outputs, size, stride), nn.ReLU())


def vgg(classes: int) -> nn.Module:
    layers = _layer(16, 32), nn.MaxPool2d(2), _layer(32, 64), nn.MaxPool2d(2), _layer(64, 192)
    return nn.Sequential(_stem(16), *layers, *classifier(192, classes))


def resnet(classes: int) -> nn.Module:
    first = _layer(24, 48, stride=2), _Residual(_layer(48, 48)), nn.MaxPool2d(2)
    second = _layer(48, 224), _Residual(_layer(224, 224, size=1))
    return nn.Sequential(_stem(24), *first, *second, *classifier(224, classes))


def densenet(classes: int) -> nn.Module:
    first = DenseLayer(_layer(16, 16)), nn.MaxPool2d(2)
    second = DenseLayer(_layer(32, 32)), DenseLayer(_layer(64, 32)), nn.MaxPool2d(2)
    return nn.Sequential(
        _stem(16), *first, *second, DenseLayer(_layer(96, 160)), *classifier(256, classes)
    )
