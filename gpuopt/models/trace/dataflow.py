"""Recording each module's `Dataflow`: its forward runs with every step deferred, and those that fuse are kept."""

import contextlib
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from gpuopt.models import discover, hf
from gpuopt.models.trace.inputs import guessed_inputs, runs_of
from gpuopt.models.trace.twin import Inputs, Twin
from gpuopt.nn.deferred.call import returned, track
from gpuopt.nn.deferred.layers import Branch, Projected, Summed, Tracked
from gpuopt.nn.deferred.scope import Dataflow, Fusion, Path, Scope, Step, find_asker, kind_of
from gpuopt.nn.deferred.source import Normed
from gpuopt.nn.deferred.value import Deferred, resolve
from gpuopt.nn.linear import Quantized
from gpuopt.runtime.compat import tree_leaves


def _ancestors(key: str) -> list[str]:
    """The keys of the values that lead to this one, and its own."""
    return list(accumulate(key.split("/"), lambda first, second: f"{first}/{second}"))


def _paths(root: nn.Module) -> dict[nn.Module, Path]:
    """To each module that `find` can reach from this one."""
    paths = {module: tuple(name.split(".")) if name else () for name, module in root.named_modules()}
    for module, path in list(paths.items()):
        for name, held in vars(module).items():
            if type(held) is dict and name != "_modules":
                paths = {each: (*path, name, key) for key, each in held.items() if isinstance(each, nn.Module)} | paths
    return paths


class _Log:
    """What the calls of one module's twin did with their deferred values, by key."""

    def __init__(self, twin: nn.Module) -> None:
        self.paths = _paths(twin)
        self.arguments: dict[tuple[str, int], list[tuple[_Log, str]]] = {}  # with the callers' values that came as each
        self.receivers: dict[str, dict[tuple[Path, str], None]] = defaultdict(dict)
        self.readers: dict[str, dict[Path, nn.Module]] = defaultdict(dict)
        self.norms: dict[str, list[tuple[_Log, str]]] = {}  # for a normed value, those that lead out to the norm
        self.needed, self.barred, self.kept = set[str](), set[str](), set[str]()
        self.mlps: dict[Fusion, str] = {}  # with the key of the input
        self.centered, self.sums, self.written = set[str](), set[str](), set[str]()
        self.has_branches, self.defers_branches = False, True
        self.residuals: dict[Path, set[str]] = defaultdict(set)  # by an MLP's first layer, its outputs that were added
        self.rotations: dict[Fusion, None] = {}
        self.fusions: dict[Fusion, None] = {}
        self.groups: dict[str, list[tuple[Path, ...]]] = defaultdict(list)

    def can_defer(self, keys: Collection[str]) -> bool:
        return not any(ancestor in self.barred for key in keys for ancestor in _ancestors(key))

    def keep(self, fusion: Fusion) -> None:
        self.fusions[fusion] = None
        self.kept.update(*map(_ancestors, fusion.keys))

    def join_norm(self, source: str, layer: Path) -> bool:
        """Keep what lets the norm before this value be computed in a layer's node. False if there is none that can."""
        chain = self.norms.get(source, [])
        if not chain or not all(log.can_defer([key]) and key not in log.needed for log, key in chain):
            return False
        for log, key in chain:
            log.kept.update(_ancestors(key))
        log, key = chain[-1]
        first, read = (log.paths[self.readers[source][layer]],), key.rpartition("/")[0]
        log.keep(Fusion("LayerNorm" if key in log.centered else "RMSNorm", (key,), first))
        if read in log.sums - log.needed:
            log.keep(Fusion("sum", (key,), first))
        for branch in log.residuals.get(first[0], ()):
            if branch not in log.needed and log.can_defer([branch]):
                log.keep(Fusion("residual", (branch,), first))
        return True

    def choose(self) -> None:
        for fusion, source in self.mlps.items():
            if self.can_defer(fusion.keys) and self.needed.isdisjoint(
                a for key in fusion.keys for a in _ancestors(key) if len(a) > len(source)
            ):
                self.keep(fusion)
                self.groups[source].append(tuple(dict.fromkeys(fusion.layers[:-1])))
                self.join_norm(source, fusion.layers[0])
        for source, readers in self.readers.items():
            layers = tuple(path for path in readers if not any(path in group for group in self.groups[source]))
            if layers and self.can_defer([source]) and (self.join_norm(source, layers[0]) or len(layers) > 1):
                self.keep(Fusion("projections", (source,), layers))
                self.groups[source].append(layers)
        for fusion in self.rotations:
            if self.can_defer(fusion.keys):
                self.keep(fusion)
        self.written = {key for key in self.written if f"{key}/norm0" in self.norms and self.can_defer([key])}
        self.kept.update(*map(_ancestors, self.written))

    def dataflow(self) -> Dataflow | None:
        """An argument that a caller defers is tracked even if nothing fuses here, which gives the forward its value."""
        arguments = [
            argument
            for argument, given in self.arguments.items()
            if argument[0] in self.kept or any(key in log.kept for log, key in given)
        ]
        needed = self.needed & (self.sums | self.norms.keys())
        steps = {
            key: Step(tuple(self.receivers[key]), tuple(self.groups[key]), key in needed, key in self.written)
            for key in sorted(self.kept)
        }
        return Dataflow(tuple(arguments), steps, tuple(self.fusions)) if arguments else None


class _RecordingScope(Scope):
    def __init__(self, twin: nn.Module, log: _Log, device: torch.device) -> None:
        super().__init__(twin, {}, device)
        self.log, self.made = log, list[weakref.ref[Deferred]]()
        self.given_out: list[tuple[str, torch.Tensor, int]] = []  # to be written to, perhaps: with their versions then

    def admit(self, value: Any, key: str) -> Any:
        value.key = key
        self._note_made(value)
        return value.realize() if isinstance(value, Branch) and not self.log.defers_branches else value

    def asked(self, value: Any) -> None:
        if find_asker() is not None:
            self.log.barred.add(value.key)

    def note(self, event: str, value: Any, *details: Any) -> None:
        log = self.log
        if event == "needed":
            log.needed.add(value.key)
        elif event == "written":
            self.given_out.append((value.key, value.made, value.made._version))
        elif event == "elsewhere":
            log.barred.add(value.key)
        elif event == "rotary":
            kind = "normed rotary" if details[0] else "rotary"
            log.rotations[Fusion(kind, tuple(each.key for each in value))] = None
        elif event == "residual" and (first := log.paths.get(value.hidden.gate.layer)) is not None:
            log.residuals[first].add(value.key)
        elif event == "mlp":
            parts, down = details
            layers = [log.paths.get(layer) for layer in (*(part.layer for part in parts), down)]
            if None not in layers:
                keys = (value.key, *(part.key for part in parts))
                log.mlps[Fusion(value.kind, keys, tuple(layers))] = parts[0].source.key  # type: ignore[arg-type]

    def _note_made(self, value: Any) -> None:
        self.made.append(weakref.ref(value))
        if isinstance(value, Projected) and value.layer in self.log.paths:
            self.log.readers[value.source.key][self.log.paths[value.layer]] = value.layer
        elif isinstance(value, Normed):
            self.log.norms[value.key] = [(self.log, value.key)]
            self.log.centered.update([value.key] * value.form.norm.centered)
        elif isinstance(value, Summed):
            self.log.sums.add(value.key)
        elif isinstance(value, Branch):
            self.log.has_branches = True
        elif isinstance(value, Tracked) and value.normed is not None:
            outer: Any = value.normed
            self.log.norms[value.key] = [(self.log, value.key), *outer.scope.log.norms[outer.key]]


class _Recorder:
    def __init__(self, model: nn.Module, patchable: Collection[nn.Module], kind: Callable[[nn.Module], type]) -> None:
        self.twin = Twin(self.call, kind=kind)
        self.blocks = {block for stack in discover.find_stacks(model) for block in stack}
        self.layers = {module: sum(isinstance(each, Quantized) for each in module.modules()) for module in patchable}
        self.logs: dict[nn.Module, _Log] = {}
        self.finished = set[nn.Module]()

    def call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """If the forward fails on deferred values and runs on real ones, it will be given real ones."""
        given: list[Any] = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Deferred)]
        for value in given:
            path = value.scope.log.paths.get(self.twin.of(module))
            if path is None or module in self.blocks:  # a block may be checkpointed, sharded or compiled later
                value.scope.log.barred.add(value.key)
            else:
                value.scope.log.receivers[value.key][path, kind_of(module)] = None
        # A module with one layer, such as a wrapper of it, leaves that to the caller's nodes.
        is_scope = self.layers.get(module, 0) > (1 if given else 0)
        try:
            output = self._in_scope(module, forward, args, kwargs) if is_scope else forward(*args, **kwargs)
        except Exception:
            if not (given or is_scope):
                raise
            with self._unnoted(given):
                output = forward(*resolve(args), **resolve(dict(kwargs)))
            if module in self.logs:
                self.logs[module].barred.update(name for name, _ in self.logs[module].arguments)
            for value in given:
                value.scope.log.barred.add(value.key)
        self.finished.add(module)
        return output

    @contextlib.contextmanager
    def _unnoted(self, values: list[Any]) -> Iterator[None]:
        """What a retry needs says nothing of the first try, which counts if both fail."""
        needed = [(log, set(log.needed)) for log in self.logs.values()] if values else []
        try:
            yield
        except Exception:
            for log, keys in needed:
                log.needed = keys
            raise

    def _in_scope(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        twin = self.twin.of(module)
        log = self.logs.get(module) or self.logs.setdefault(module, _Log(twin))
        scope, arguments = _RecordingScope(twin, log, torch.device("meta")), []
        parameters = inspect.signature(forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        names += [str(position) for position in range(len(names), len(args))]
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            arguments.append((name, names.index(name) if name in names else -1))
            callers = log.arguments.setdefault(arguments[-1], [])
            callers += [(value.scope.log, value.key)] if isinstance(value, Deferred) else []  # type: ignore[attr-defined]
        tracked = track(lambda _: scope, arguments, args, kwargs)
        try:
            output = returned(twin, forward(*tracked[0], **tracked[1]))
        except Exception:
            if not (log.has_branches and log.defers_branches):
                raise
            log.defers_branches = False  # it may take all the others
            return self._in_scope(module, forward, args, kwargs)
        del tracked
        log.written.update(key for key, tensor, version in scope.given_out if tensor._version != version)
        # One that is still alive has been stored somewhere, and whoever reads it there expects a tensor.
        if branches := [leaf for leaf in tree_leaves(output) if isinstance(leaf, Branch)]:  # they hold some of these
            branches[0].scope.made += scope.made  # type: ignore[attr-defined]
        else:
            for value in [value for reference in scope.made if (value := reference()) is not None]:
                value.scope.log.barred.add(value.key)  # type: ignore[attr-defined]
        return output


def record_dataflows(
    model: nn.Module, inputs: Inputs | None, patchable: Collection[nn.Module], kind: Callable[[nn.Module], type]
) -> tuple[dict[nn.Module, Dataflow], dict[nn.Module, str]]:
    """That of each `patchable` module in which something fuses, and why the recording of any model stopped.

    A module of transformers that no recording finishes is then run by itself. `kind` gives a twin its class.
    """
    recorder, stopped = _Recorder(model, patchable, kind), {}
    for part, example in runs_of(model, inputs).items():
        if (error := recorder.twin.run(part, example)[1]) is not None:
            stopped[part] = f"its forward could not be recorded to the end ({error})"
    for module in patchable:
        is_part = hf.transformers_name(module) and not hf.is_pretrained(module) and recorder.layers[module] > 1
        if is_part and module not in recorder.finished and not discover.find_stacks(module):
            recorder.twin.run(module, guessed_inputs(module))
    recorder.twin.close()
    for log in recorder.logs.values():
        log.choose()
    return {module: flow for module, log in recorder.logs.items() if (flow := log.dataflow())}, stopped
