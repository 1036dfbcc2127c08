"""How often `compare` names the module at fault in an export, with the module or its hooked values as the reference.

The architectures are small ones from transformers, with random weights. Seed 0 is for development.
"""

import argparse
import copy
import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch import nn

import tracediff

Sample = tuple[torch.Tensor, ...]
Network = tuple[nn.Module, Callable[[], Sample]]


class Tupled(nn.Module):
    """Returns the first two results of a transformers model."""

    def __init__(self, config: hf.PretrainedConfig) -> None:
        super().__init__()
        self.net = hf.AutoModel.from_config(config)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> Sample:
        return self.net(x, **({} if mask is None else {"attention_mask": mask})).to_tuple()[:2]


def picture() -> Sample:
    return (torch.randn(1, 3, 64, 64) * (0.5 + torch.rand(())),)


def sentence() -> Sample:
    return torch.randint(100, (1, 12)), (torch.arange(12) < torch.randint(8, 13, ()))[None].long()


_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
_TEXT = {**_SMALL, "vocab_size": 100, "intermediate_size": 64, "use_cache": False}
NETWORKS: dict[str, Callable[[], Network]] = {
    "resnet": lambda: (Tupled(hf.ResNetConfig(hidden_sizes=[16, 32, 64], depths=[2, 2, 1])), picture),
    "mobilenet": lambda: (Tupled(hf.MobileNetV2Config(depth_multiplier=0.35, tf_padding=False)), picture),
    "vit": lambda: (Tupled(hf.ViTConfig(image_size=64, intermediate_size=64, **_SMALL)), picture),
    "bert": lambda: (Tupled(hf.BertConfig(**_TEXT)), sentence),
    "llama": lambda: (Tupled(hf.LlamaConfig(**_TEXT)), sentence),
}


class Faulty(nn.Module):
    """Follows a module with a step that its export gets wrong."""

    def __init__(self, inner: nn.Module, step: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.inner, self.step = inner, step

    @property
    def weight(self) -> torch.Tensor:
        """Some parents read its type."""
        return self.inner.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.step(self.inner(x))


def _is_example(x: torch.Tensor, seen: dict[str, float]) -> bool:
    return bool((x.std() - seen.setdefault("std", x.std().detach().numpy().item())).abs() < 1e-6)


def _branch() -> Callable[[torch.Tensor], torch.Tensor]:
    seen: dict[str, float] = {}
    return lambda x: x if _is_example(x, seen) else x.tanh()


# What tracing freezes; and what differs once the module is changed after its export.
TRACED = {
    "frozen number": lambda: lambda x: x / float(x.abs().max()),
    "frozen shift": lambda: lambda x: x - x.flatten()[1::7].max().item(),
    "frozen branch": _branch,
}
CHANGED = {"left out": lambda x: x.tanh(), "other order": lambda x: x.flip(1)}


def calibrated(name: str) -> Network:
    """Give each BatchNorm real statistics, or a deep network with random weights fades to nothing."""
    module, draw = NETWORKS[name]()
    norms = [part for part in module.modules() if isinstance(part, nn.BatchNorm2d)]
    for part in norms:
        part.momentum = 1.0
        nn.init.normal_(part.bias, std=0.2)
    if norms:
        module.train()(torch.cat([draw()[0] for _ in range(16)]))
    return module.eval(), draw


def export(module: nn.Module, example: Sample, path: Path, dynamo: bool) -> Path:
    names = ["x", "mask"][: len(example)]
    torch.onnx.export(module, example, path, input_names=names, dynamo=dynamo, verbose=False)
    return path


def save_hooks(module: nn.Module, sample: Sample, folder: Path) -> Path:
    """Save each innermost module's last result, as most users' scripts do."""

    def save(name: str, result: object) -> None:
        if isinstance(result, torch.Tensor):
            np.save(folder / f"{name}.npy", result.detach().numpy())

    parts = [(n, m) for n, m in module.named_modules() if isinstance(m, Faulty) or not any(m.children())]
    hooks = [m.register_forward_hook(lambda _, __, result, n=n: save(n, result)) for n, m in parts]
    for name, values in [*zip(["x", "mask"], sample, strict=False), ("output", module(*sample)[0])]:
        save(name, values)
    for hook in hooks:
        hook.remove()
    return folder


def list_cases(
    module: nn.Module, example: Sample, folder: Path, dynamo: bool, count: int
) -> Iterator[tuple[str, str | None, nn.Module, Path]]:
    """Yield a kind of fault, the module at fault, the reference and its export."""
    sound = export(module, example, folder / "sound.onnx", dynamo)
    yield "sound", None, module, sound
    called: list[str] = []
    weighted = [(n, m) for n, m in module.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    hooks = [m.register_forward_hook(lambda *_, n=n: called.append(n)) for n, m in weighted]
    module(*example)
    for hook in hooks:
        hook.remove()
    for kind in ["other weights", *CHANGED, *(() if dynamo else TRACED)] * count:
        name, changed, path = random.choice(called), copy.deepcopy(module), sound
        part = changed.get_submodule(name)
        if kind == "other weights":
            part.weight.data += 0.2 * part.weight.std() * torch.randn_like(part.weight)
        else:
            if kind in TRACED:
                changed.set_submodule(name, Faulty(part, TRACED[kind]()).eval())
                path = export(changed, example, folder / "frozen.onnx", dynamo)
            else:
                part.register_forward_hook(lambda _, __, result, step=CHANGED[kind]: step(result))
        yield kind, name, changed, path


def rate(report: tracediff.Report, truth: str | None) -> str:
    status = report.verdict.status
    if truth is None:
        return "right" if status == "ok" else "wrong" if status == "localized" else "unsure"
    if (report.verdict.snr_db or 0) >= 60:
        return "harmless"
    if status != "localized":
        return "wrong" if status == "ok" else "unsure"
    named = [row.module.split(", ") for row in report.rows if row.tensor in report.verdict.culprits]
    return "right" if all(truth in modules for modules in named) else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=1, help="faults of each kind, for each export")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    totals = Counter[tuple[str, bool, str]]()
    for network in arguments.networks:
        random.seed(f"{network} {arguments.seed}")
        torch.manual_seed(arguments.seed)
        module, draw = calibrated(network)
        example, samples = draw(), [draw() for _ in range(3)]
        for dynamo in (False, True):
            with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
                for kind, truth, reference, path in list_cases(
                    module, example, Path(scratch), dynamo, arguments.count
                ):
                    hooks = save_hooks(reference, samples[0], Path(tempfile.mkdtemp(dir=scratch)))
                    for form, given in (("module", (reference, path, samples)), ("folder", (hooks, path))):
                        report = tracediff.compare(*given)
                        totals[form, truth is not None, outcome := rate(report, truth)] += 1
                        if outcome in ("wrong", "unsure"):
                            print(f"{outcome}: {network}, {dynamo=}, {form}, {kind} in {truth}:", flush=True)
                            print(f"  {report.verdict.summary}")
    for (form, is_faulty, outcome), count in sorted(totals.items()):
        print(f"{form}, {'faulty' if is_faulty else 'sound'}: {count} {outcome}")


if __name__ == "__main__":
    main()
