"""Text to train on, and cutting it into sequences of bytes."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch

HELD_OUT_EVERY = 20
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_USE_UTF8 = "If its encoding is UTF-16, cp1252 or another, save it as UTF-8"


def standard_library() -> bytes:
    """The source of Python's own standard library: about 10 MB of code and English."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in root.rglob("*.py") if _NOT_LIBRARY.isdisjoint(path.relative_to(root).parts))
    return b"\n".join(path.read_bytes() for path in paths if path.is_file())


def python_help() -> str:
    """The paragraphs of the language reference that ships with Python: each once, without code, tables or headings."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    paragraphs = dict.fromkeys(" ".join(block.split()) for block in blocks)
    return "\n\n".join(text for text in paragraphs if text[:1].isupper() and text.endswith((".", ":")))


def read_text(path: Path) -> str:
    """Without any byte order mark, and with every line ending in a newline alone."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{error}. {_USE_UTF8}") from error
    if "\0" in text:  # UTF-16 with no byte order mark can be valid UTF-8
        raise ValueError(f"it holds zero bytes, as no text in UTF-8 does. {_USE_UTF8}")
    return text


def split(text: bytes, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Training and held-out sequences of context + 1 bytes, which share no byte of the text."""
    length = context + 1
    if len(text) < HELD_OUT_EVERY * length:
        raise ValueError(f"it has {len(text):,} bytes, and a context of {context} needs {HELD_OUT_EVERY * length:,}")
    count = len(text) // length
    sequences = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: count * length].view(count, length)
    held_out = torch.arange(count) % HELD_OUT_EVERY == HELD_OUT_EVERY - 1
    return sequences[~held_out], sequences[held_out]


def bigram_loss(train: torch.Tensor, held_out: torch.Tensor) -> float:
    """The held-out loss of predicting each byte from the one before it: the mark that a model must beat."""

    def pair_counts(sequences: torch.Tensor) -> torch.Tensor:
        total = torch.zeros(256 * 256, dtype=torch.float64)
        for part in sequences.split(4096):
            total += (part[:, :-1].long() * 256 + part[:, 1:]).flatten().bincount(minlength=256 * 256)
        return total.view(256, 256)

    seen, asked = pair_counts(train) + 0.01, pair_counts(held_out)
    return -((seen / seen.sum(1, keepdim=True)).log() * asked).sum().item() / asked.sum().item()
