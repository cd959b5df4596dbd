"""The README and the manual: their Python runs, their links resolve, and their commands exist.

A page's Python blocks run in order, in one namespace and an empty folder. A block that only lists signatures is
compared with the real ones. The README must run as pasted. The manual may assume `torch` and `gpuopt`, and the names
that `ASSUMED` gives its page.
"""

import argparse
import contextlib
import functools
import inspect
import os
import re
import runpy
import shlex
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gpuopt
from tests.models.families import make

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)


def blocks(page, language):
    """Each block, after as many empty lines as make a traceback give its place on the page."""
    text = (ROOT / page).read_text("utf-8")
    found = [block for block in FENCE.finditer(text) if block[1] == language]
    return ["\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]) for block in found]


def prose(path):
    return FENCE.sub("", path.read_text("utf-8"))


@contextlib.contextmanager
def a_language_model(device):
    model, batch = make("Llama", device, hidden_size=64, intermediate_size=96, num_attention_heads=4)
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({chr(ord("a") + index): index for index in range(26)}, []))
    tokens = batch["input_ids"]
    yield {
        "model": model,
        "config": model.config,
        "device": device,
        "tokenizer": PreTrainedTokenizerFast(
            tokenizer_object=letters, model_input_names=["input_ids", "attention_mask"]
        ),
        "texts": ["the quick brown fox", "jumps over the lazy dog"],
        "tokens": tokens,
        "micro_batches": [batch, batch],
        "optimizer": torch.optim.AdamW(model.parameters()),
        "hidden": torch.randn(*tokens.shape, 64, device=device, requires_grad=True),
        "head": model.lm_head,
        "target": tokens,
    }


@contextlib.contextmanager
def a_mesh_of_one_process(device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    if sys.platform != "linux" or not dist.is_available() or not dist.is_backend_available(backend):
        pytest.skip(f"needs {backend}, and Linux's loopback")
    from torch.distributed.device_mesh import init_device_mesh

    from examples.transformer import Transformer

    def make_model():
        return Transformer(64, 2, 16, torch.nn.RMSNorm, torch.nn.GELU)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            mesh = init_device_mesh(device.type, (1, 1), mesh_dim_names=("data", "tensor"))
            yield {"make_model": make_model, "mesh": mesh}
        finally:
            dist.destroy_process_group()


@contextlib.contextmanager
def only_a_default_device(device):
    with device:
        yield {}


# What stands for the reader's own objects. They are made afresh for each block, since most blocks change the model.
ASSUMED = {
    "README.md": lambda device: contextlib.nullcontext({}),  # it picks its own device
    **{f"docs/{name}.md": a_language_model for name in ("fine-tuning", "lora", "serving")},
    **{f"docs/reference/{name}.md": a_language_model for name in ("audit", "convert", "frozen", "linear", "loss")},
    "docs/pretraining.md": a_mesh_of_one_process,
}


def is_true_signature(name, parameters):
    """`**options` stands for any further keyword-only parameters."""
    try:
        written = inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch})).parameters.values()
        true = inspect.signature(functools.reduce(getattr, name.split("."), gpuopt)).parameters.values()
    except (AttributeError, NameError, SyntaxError):
        return False
    written, true = ([(each.name, each.kind, each.default) for each in listed] for listed in (written, true))
    if written and written[-1][1] == inspect.Parameter.VAR_KEYWORD:
        written[-1:] = [each for each in true[len(written) - 1 :] if each[1] >= inspect.Parameter.KEYWORD_ONLY]
    return written == true


def lists_signatures(block):
    lines = re.sub(r",\n +", ", ", re.sub(r" *#.*", "", block)).split("\n")
    calls = [re.fullmatch(r"(?:[\w, ]+ = )?gpuopt\.([\w.]+)\((.*)\)", line) for line in lines if line]
    return all(call and is_true_signature(*call.groups()) for call in calls)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run(page, real_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"} | ({} if page == "README.md" else {"torch": torch, "gpuopt": gpuopt})
    for block in blocks(page, "python"):
        if not lists_signatures(block):  # so a signature that is out of date fails as code
            with ASSUMED.get(page, only_a_default_device)(real_device) as assumed:
                names |= assumed
                exec(compile(block, ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_these_tests(page):
    text = (ROOT / page).read_text("utf-8")
    assert not re.search("```|~~~", prose(ROOT / page)), "a fence is not closed, or is of another kind"
    for language, block in FENCE.findall(text):
        assert language in ("python", "sh", "", "text", "json", "toml"), block
        assert language or not re.search(r"^ *(import |gpuopt\.\w+\(|scripts/)", block, re.MULTILINE), block


def anchors(path):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(path)), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{name}-{copy}" if copy else name for name in names for copy in range(names.count(name))}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(ROOT / page))):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def commands(page):
    """The words of each command in a shell block, and of each in the prose that runs a program of the project."""
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    quoted = re.findall(r"`([^`]*)`", prose(ROOT / page))
    lines += [line for line in quoted if re.match(r"(\w+=\S+ )*(scripts/|examples/|\.ci/|python |pip )", line)]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def check_program(path, arguments):
    """Run the program until it has parsed its arguments."""

    class Parsed(Exception):
        pass

    def parse(parser, parse_args=argparse.ArgumentParser.parse_args):
        parser.allow_abbrev = False
        parse_args(parser, arguments)
        raise Parsed

    if arguments and "parse_args()" in path.read_text("utf-8"):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
            patch.syspath_prepend(ROOT / "examples")
            patch.setattr(argparse.ArgumentParser, "parse_args", parse)
            try:
                runpy.run_path(str(path), run_name="__main__")
            except ModuleNotFoundError as error:
                pytest.skip(f"{path.name} needs {error.name}")
    else:
        assert path.is_file() and not any(word.startswith("-") for word in arguments), path


def check_pytest(arguments, config):
    options, unknown = config._parser.parse_known_and_unknown_args(arguments)
    assert not unknown or (unknown == ["-n"] and not config.pluginmanager.hasplugin("xdist")), unknown
    markers = {line.partition(":")[0] for line in config.getini("markers")}
    assert set(re.findall(r"\w+", options.markexpr)) <= markers | {"and", "or", "not"}
    tests = " ".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    assert [word for word in re.findall(r"\w+", options.keyword) if word not in tests] == []


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_exist(page, pytestconfig):
    scripts = {"scripts/train": "examples/train.py", "scripts/bench": "benchmarks/__main__.py"}
    for words in commands(page):
        for place, word in enumerate(words):
            rest, module = words[place + 1 :], word if words[place - 1 : place] == ["-m"] else ""
            if re.match(r"(scripts|examples|benchmarks|tests|docs|gpuopt|\.ci)/", word):
                assert list(ROOT.glob(word)), word
            if word.startswith(("scripts/", ".ci/")):
                assert os.access(ROOT / word, os.X_OK), word
            if word == "scripts/test" or module == "pytest":
                check_pytest(rest, pytestconfig)
            elif word in scripts or re.fullmatch(r"examples/[\w/]+\.py", word):
                check_program(ROOT / scripts.get(word, word), rest)
            elif module.split(".")[0] in ("gpuopt", "benchmarks", "examples", "tests"):
                path = ROOT / module.replace(".", "/")
                check_program(path / "__main__.py" if path.is_dir() else path.with_suffix(".py"), rest)
            elif extras := re.fullmatch(r"\.\[(.*)\]", word):
                declared = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
                assert set(extras[1].split(",")) <= set(declared), word
