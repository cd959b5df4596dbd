"""Writing files aside, and moving them into place only once they are whole."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def check_path(argument: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{argument} must be a str or an os.PathLike; got {type(value).__name__}")
    if value == "":
        raise ValueError(f"{argument} must not be empty; got ''")
    return Path(value)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """An empty folder on the file system of `parent`, with the permissions that a new one gets there."""
    with tempfile.TemporaryDirectory(prefix=".gpuopt-partial-", dir=parent, ignore_cleanup_errors=True) as private:
        Path(private, "new").mkdir()
        yield Path(private, "new")


def _settle(file: Path, destination: Path) -> None:
    """Put the bytes on the disk, so that no power cut leaves the new name without them."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())
    # safetensors makes files that only their owner can read.
    mode = stat.S_IMODE(destination.stat().st_mode) if destination.exists() else file.parent.stat().st_mode & 0o666
    with suppress(OSError):  # some mounts have no permissions
        file.chmod(mode)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Gives a name to write to. That file replaces `path` in one step, unless the block raises."""
    with _scratch(path.parent) as scratch:
        yield scratch / path.name
        _settle(scratch / path.name, path)
        os.replace(scratch / path.name, path)


@contextmanager
def staged_directory(directory: Path, is_stale: Callable[[str], object], last: str) -> Iterator[Path]:
    """Gives a folder to write to. Its files go to `directory`, unless the block raises or writes none.

    Args:
        is_stale: Whether the file of this name must go even if nothing replaces it.
        last: The file without which the rest are not read. It leaves first and arrives last, so that a process that
            is killed in between leaves no mixture that can be loaded.
    """
    directory = directory.resolve()
    existing = next(folder for folder in (directory, *directory.parents) if folder.exists())
    with _scratch(existing) as scratch:
        inner = scratch / directory.relative_to(existing)
        inner.mkdir(parents=True, exist_ok=True)
        yield inner
        new = sorted((file.name for file in inner.iterdir()), key=lambda name: (name == last, name))
        if not new:
            return
        for name in new:
            _settle(inner / name, directory / name)
        if existing == directory:
            old = [name for name in sorted(os.listdir(directory)) if name in new or is_stale(name)]
            _exchange(directory, sorted(old, key=lambda name: name != last), inner, new)
            return
        with ExitStack() as undo:
            for folder in reversed(directory.parents):
                with suppress(FileExistsError):
                    if not folder.exists():
                        folder.mkdir()
                        undo.callback(_remove_if_empty, folder)
            os.replace(inner, directory)
            undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _exchange(directory: Path, old: list[str], source: Path, new: list[str]) -> None:
    for name in old:
        if (directory / name).is_dir():
            raise IsADirectoryError(f"directory must hold no folder called {name}; got one in {directory}")
    earlier = Path(tempfile.mkdtemp(prefix="gpuopt-earlier-", dir=directory))
    moves = [(directory / name, earlier / name) for name in old] + [(source / name, directory / name) for name in new]
    begun = []
    try:
        for move in moves:
            begun.append(move)  # first, since an interrupt can come just after the move
            os.replace(*move)
    except BaseException:
        try:
            for origin, destination in reversed(begun):
                if not os.path.lexists(origin):
                    os.replace(destination, origin)
        except OSError as error:
            raise OSError(f"could not put the earlier files of {directory} back; they are in {earlier}") from error
        _remove_if_empty(earlier)
        raise
    shutil.rmtree(earlier, ignore_errors=True)
