"""torchvision's `roi_align`, `roi_pool` and `deform_conv2d`, with their gradients."""

import copy
import math

import poptile
import pytest
import torch
from capturing import Call, check, plain, refusal
from gradient_checks import Trained, check_training
from torch import Tensor, nn
from torchvision.ops import DeformConv2d, RoIAlign, deform_conv2d, roi_align, roi_pool

# Within the image, across its edges, far larger, outside it, tiny, empty and inside out.
ROIS = torch.tensor(
    [
        [0, 1.3, 2.1, 14.2, 9.7],
        [1, -4, -3, 7.5, 30],
        [1, -150.2, -77, 203, 91.5],
        [0, -21, -25, 20.5, 23],
        [0, 40, 40, 60, 50],
        [1, 3, 3, 3.2, 3.1],
        [0, 4, 4, 4, 4],
        [1, 12, 9, 2, 1],
    ]
)


def weights(*shape):
    return nn.Parameter(torch.randn(shape))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 1, 2])
def test_regions_and_their_gradients(ratio, aligned):
    def pooled(m, _):
        return roi_align(m.features, m.rois, (2, 3), 0.5, ratio, aligned)

    rois = nn.Parameter(ROIS.clone())
    check_training(Trained(pooled, features=weights(2, 3, 6, 9), rois=rois), steps=1)


@pytest.mark.parametrize("ratio", [-1, 3])
def test_lists_of_boxes(ratio):
    boxes = torch.rand(40, 4, dtype=torch.float64) * 30 - 8
    lists = [boxes[:25], boxes[:0], boxes[25:]]
    check(RoIAlign(2, 1.0, ratio), (torch.randn(3, 2, 7, 1, dtype=torch.float64), lists))


def test_the_first_greatest_element_of_a_bin_gets_its_gradient():
    def pooled(m, _):
        return roi_pool(m.features, m.rois, (2, 3), 0.5)

    features, rois = nn.Parameter(torch.randn(2, 3, 6, 9).round()), nn.Parameter(ROIS.clone())
    check_training(Trained(pooled, features=features, rois=rois), steps=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_greatest_elements_and_their_places(dtype):
    x = torch.randn(2, 3, 6, 9, dtype=dtype).round()
    for odd in math.nan, -math.inf, math.inf:
        x[torch.rand(x.shape) < 0.1] = odd
    rois = torch.cat([torch.randint(2, (60, 1)), torch.randint(-7, 24, (60, 4))], 1).to(dtype)
    check(lambda x, rois: torch.ops.torchvision.roi_pool(x, rois, 0.5, 3, 7), (x, rois))


@pytest.mark.parametrize("pool", [roi_align, roi_pool])
def test_no_regions_give_a_gradient_of_zeros(pool):
    def pooled(m, x):
        return x + pool(m.features, ROIS[:0], 2).sum()

    check_training(Trained(pooled, features=weights(1, 2, 4, 4)), steps=1)


def test_features_that_are_not_finite_stay_in_their_bins_or_fail_the_call():
    x = torch.randn(2, 2, 6, 9)
    # For a sample outside, torchvision's CPU kernel multiplies an image's first element by 0.
    x[0, 0, 0, 1], x[1, 1, 3, 2] = math.nan, math.inf
    for size in 2, 3:
        check(RoIAlign(size, 0.5, 2), (x, ROIS))
    assert "need a `sampling_ratio`" in refusal(RoIAlign(3, 0.5, -1), x, ROIS)


@pytest.mark.parametrize("ratio", [-1, 2])
def test_a_region_of_no_image_fails_the_call(ratio):
    assert "out of range" in refusal(RoIAlign(2, 1.0, ratio), torch.ones(1, 1, 4, 4), ROIS)


@pytest.mark.parametrize(
    ("groups", "offset_groups", "settings"),
    [(1, 1, {"padding": 1}), (2, 3, {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)})],
)
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("spread", [0, 2])
def test_deformable_convolutions_and_their_gradients(
    groups, offset_groups, settings, has_mask, spread
):
    """Training starts with offsets of 0, where the interpolation has its corners."""
    x, layer = weights(2, 6, 5, 6), DeformConv2d(6, 4, (3, 2), groups=groups, **settings)
    field = torch.conv2d(x, layer.weight, groups=groups, **settings).shape[2:]
    offset = nn.Parameter(torch.randn(2, offset_groups * 12, *field) * spread)
    mask = weights(2, offset_groups * 6, *field) if has_mask else None
    model = Trained(lambda m, _: m.c(m.x, m.offset, m.mask), c=layer, x=x, offset=offset, mask=mask)
    check_training(model, steps=1)


def test_offsets_far_outside_read_zeros():
    offset = torch.tensor([math.inf, 0, -1e30, 0.5]).repeat(9).view(1, 4, 3, 3)
    offset[0, :, 1] = 0.25
    check(deform_conv2d, (torch.randn(1, 2, 3, 4), offset, torch.randn(3, 2, 1, 2)))


def test_offsets_of_another_shape_are_refused():
    operands = torch.ones(1, 2, 5, 5), torch.ones(1, 8, 5, 5), torch.ones(3, 2, 2, 2)
    assert "the offsets must be f32[1,8,4,4]" in refusal(plain(deform_conv2d), *operands)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.layer = nn.Conv2d(2, 18, 3, padding=1), DeformConv2d(2, 3, 3, padding=1)

    def forward(self, x: Tensor, rois: Tensor):
        y = self.layer(x, self.offsets(x))
        listed = roi_align(y, [rois[:, 1:]], [1, 3], 0.5, 2, True)
        return roi_align(y, rois, [2, 2], 0.5), listed, roi_pool(y, rois, [2, 2], 0.5)


def test_files(files):
    model, inputs = Head(), (torch.randn(2, 2, 6, 9), ROIS)
    for path in files.script(model), files.trace(model, *inputs), files.export(model, *inputs):
        files.compare(path, *inputs)


def test_autocast(files):
    def cast(m, x, rois):
        with torch.autocast("cpu", torch.bfloat16):
            return roi_align(m.layer(x), rois * 1.01, 2, 0.5)

    model, inputs = Call(cast, layer=nn.Conv2d(2, 2, 1)), (torch.randn(2, 2, 6, 9), ROIS)
    check(model, inputs)
    files.compare(files.export(model, *inputs), *inputs)


def test_boxes_keep_their_digits_in_half_precision():
    model = Call(lambda m, x, rois: roi_align(m.layer(x), rois + 1000, 2, 1, 2), layer=nn.Tanh())
    x, rois = torch.randn(1, 1, 4, 1100), torch.tensor([[-1000, 50.27, -999, 52.27, -997]])
    options = poptile.Options()
    options.Precision.setComputeType(torch.float16)
    found = poptile.inferenceModel(copy.deepcopy(model), options)(x, rois)
    torch.testing.assert_close(found, model(x, rois), rtol=0, atol=2e-3)
