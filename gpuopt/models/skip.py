"""Matching the `skip` patterns of `convert` and `freeze`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from gpuopt.models.discover import Linears
from gpuopt.models.report import summarize


def match_skipped(skip: str | Iterable[str], model: nn.Module, linears: Linears) -> dict[nn.Module, str]:
    """The modules that `skip` names, directly or through a module that holds them, each with its reason."""
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    matched: dict[nn.Module, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold fnmatch patterns as strings; got {pattern!r}")
        hits = [
            module
            for name, module in model.named_modules(remove_duplicate=False)
            if fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")
        ]
        if not any(module in linears for module in hits):
            known = summarize({names[0]: "The Linears are" for names in linears.values()})[0].strip()
            raise ValueError(f"skip pattern {pattern!r} matches no Linear. {known}")
        matched = dict.fromkeys(hits, f"matches {pattern!r}") | matched
    return matched
