"""The architectures from torchvision and timm, as narrow and shallow as each allows."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from torch import nn

from corpus.architecture import Architecture, Port

_IMAGE = (Port("x", ("batch", 3, "height", "width")),)
_ANY_SIDES = {"height": (64, 96, 48), "width": (64, 80, 72)}
_VIDEO = (Port("x", ("batch", 3, "frames", "height", "width")),)
_ANY_CLIP = {"frames": (4, 6, 8), "height": (32, 48, 24), "width": (32, 40, 24)}


def _torchvision(path: str, **settings: Any) -> nn.Module:
    import torchvision  # type: ignore[import-untyped]

    model: nn.Module = operator.attrgetter(path)(torchvision.models)(num_classes=24, **settings)
    return model


def _convnext() -> nn.Module:
    from torchvision.models import convnext  # type: ignore[import-untyped]

    stages = [convnext.CNBlockConfig(16, 32, 1), convnext.CNBlockConfig(32, None, 2)]
    model: nn.Module = convnext.ConvNeXt(stages, num_classes=24)
    return model


def _video_resnet() -> nn.Module:
    from torchvision.models.video import resnet  # type: ignore[import-untyped]

    convolutions = [resnet.Conv3DSimple, resnet.Conv2Plus1D] + [resnet.Conv3DNoTemporal] * 2
    model: nn.Module = resnet.VideoResNet(
        resnet.BasicBlock, convolutions, [1, 1, 1, 1], resnet.BasicStem, num_classes=24
    )
    return model


def _timm(name: str, **settings: Any) -> nn.Module:
    import timm

    model: nn.Module = timm.create_model(name, num_classes=24, **settings)
    return model


def _from_torchvision(path: str, **settings: Any) -> Architecture:
    name = path.rpartition(".")[2].lower()
    return _image_model(name, partial(_torchvision, path, **settings), settings.get("image_size"))


def _from_timm(name: str, **settings: Any) -> Architecture:
    return _image_model(name, partial(_timm, name, **settings), settings.get("img_size"))


def _image_model(name: str, build: partial[nn.Module], side: int | None = None) -> Architecture:
    """With a `side`, only the batch is open."""
    if side is None:
        return Architecture(name, build, _IMAGE, _ANY_SIDES)
    return Architecture(name, build, (Port("x", ("batch", 3, side, side)),), {})


_SWIN = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4]}
_VIT = {"img_size": 64, "embed_dim": 32, "depth": 2, "num_heads": 2}
_STAGES = {"depths": (1, 1, 1, 1), "dims": (16, 24, 32, 48)}

ARCHITECTURES = [
    _from_torchvision("resnet18"),
    _from_torchvision("squeezenet1_1"),
    _from_torchvision(
        "MobileNetV2", inverted_residual_setting=[[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 1, 2]]
    ),
    _from_torchvision(
        "ShuffleNetV2", stages_repeats=[2, 1, 1], stages_out_channels=[16, 32, 48, 64, 96]
    ),
    _from_torchvision("DenseNet", growth_rate=8, block_config=(2, 2), num_init_features=16),
    _image_model("convnext", partial(_convnext)),
    _from_torchvision(
        "VisionTransformer",
        image_size=64,
        patch_size=16,
        num_layers=2,
        num_heads=2,
        hidden_dim=32,
        mlp_dim=64,
    ),
    _from_torchvision("SwinTransformer", patch_size=[4, 4], window_size=[4, 4], **_SWIN),
    _from_torchvision("segmentation.lraspp_mobilenet_v3_large", weights_backbone=None),
    Architecture("videoresnet", partial(_video_resnet), _VIDEO, _ANY_CLIP),
    # With open sides, `torch.export` works on its padding for minutes, and then cannot save it.
    _image_model("tf_efficientnet_b0", partial(_timm, "tf_efficientnet_b0"), side=72),
    _from_timm("resnetv2_50d_gn", layers=[1, 1], channels=(128, 256)),
    _from_timm("resnest14d", channels=(16, 16, 32, 32)),
    _from_timm("test_nfnet"),
    _from_timm("convnextv2_atto", **_STAGES),
    _from_timm("edgenext_xx_small", **_STAGES),
    _from_timm("mambaout_femto", **_STAGES),
    _from_timm(
        "pvt_v2_b0",
        depths=(1, 1),
        embed_dims=(16, 32),
        num_heads=(1, 2),
        sr_ratios=(4, 2),
        mlp_ratios=(2, 2),
    ),
    _from_timm("deit_tiny_distilled_patch16_224", **_VIT),
    _from_timm("beit_base_patch16_224", **_VIT),
    _from_timm("eva02_tiny_patch14_224", **_VIT | {"img_size": 56}),
    _from_timm("xcit_nano_12_p16_224", embed_dim=32, depth=1, cls_attn_layers=1),
    _from_timm("swinv2_tiny_window8_256", img_size=64, **_SWIN),
    _from_timm("levit_128s", img_size=64, embed_dim=(32, 48), num_heads=(2, 3), depth=(1, 1)),
]
