"""Files that must be refused, each with what its error must say."""

import shutil
from pathlib import Path

import torch
from torch import Tensor, nn

from cases.harness import FORMS, UNDECOMPOSED, Forward, Function, normal, trace


class Counting(nn.Module):
    """Keeps its state in a plain attribute, which capturing freezes."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = torch.zeros(shape, dtype=torch.int64)

    def forward(self, x: Tensor) -> Tensor:
        self.count += 1
        return x * self.count.sum()


class Overlapping(nn.Module):
    whole: Tensor
    part: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("whole", normal(6))
        self.register_buffer("part", self.whole[2:4])

    def forward(self, x: Tensor) -> Tensor:
        self.part.add_(1)
        return x * self.whole.sum()


class Transposed(nn.Module):
    """`reshape` copies this buffer, but would alias a contiguous one."""

    state: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("state", normal(2, 3).t())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.state.reshape(-1).add_(1).sum()


def several_unsupported(x: Tensor) -> object:
    return torch.special.bessel_j0(torch.special.airy_ai(x).relu() + 1), torch.special.bessel_y0(x)


def unknown_strides(x: Tensor) -> object:
    y = x.transpose(0, 1) * 2
    y.reshape(-1).add_(1)
    return y


def write_through_expand(x: Tensor) -> object:
    y = x[0].clone()
    y.expand(2, *y.shape)[0].add_(1)
    return y


def save_all(folder: Path) -> None:
    torch.manual_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)

    def path(name: str, *phrases: str) -> Path:
        (folder / f"{name}.txt").write_text("\n".join(phrases) + "\n")
        return folder / name

    def save(name: str, model: Forward, forms: tuple[str, ...], *phrases: str) -> None:
        module = model if isinstance(model, nn.Module) else Function(model)
        inputs = (normal(2, 2, 4, 4),)
        for form in forms:
            target = path(f"{name}.{form}", *phrases)
            if form == "model.pt":
                trace(module, inputs).save(target)
            else:
                program = torch.export.export(module, inputs)
                program = program.run_decompositions() if form == "core.pt2" else program
                torch.export.save(program, target)

    how, linear, traced = "torch.export.save", nn.Linear(2, 2), ("model.pt",)
    torch.save(linear.state_dict(), path("state_dict.pt", "state dict", how))
    torch.save(linear, path("module.pt", "pickled torch.nn.modules.linear.Linear", how))
    torch.save(linear, path("legacy.pt", "torch.save", how), _use_new_zipfile_serialization=False)

    with torch.no_grad():
        names = (
            "3 ops",
            "aten.special_airy_ai",
            "aten.special_bessel_j0",
            "aten.special_bessel_y0",
            ".py:",
            "run_decompositions()",
        )
        save("several_unsupported", several_unsupported, FORMS, *names)
        save("mask", lambda x: x[x > 0].chunk(2), traced, "aten.chunk", "depends on data")
        save(
            "value",
            lambda x: torch.zeros(x.abs().sum().long()),
            traced,
            "read into a Python number",
        )
        save("unknown_strides", unknown_strides, UNDECOMPOSED, "aten.add_", "aten.reshape")
        save("expanded", write_through_expand, UNDECOMPOSED, "aten.expand", "share memory")
        for shape in ((), (2,), (40,)):
            save(f"attribute_of_{sum(shape)}", Counting(*shape), traced, "register_buffer")
        save("overlapping", Overlapping(), UNDECOMPOSED, "`part`", "shares memory")
        save("transposed", Transposed(), UNDECOMPOSED, "aten.reshape", "strides")
