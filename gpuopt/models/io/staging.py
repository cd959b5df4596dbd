"""Writing files aside, and moving them into place only once they are whole."""

import os
import re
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


def target_of(path: Path) -> Path:
    """What `open` would write: the path with every symbolic link followed, even to a file that is not there yet."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()  # raises for a loop of links
    return path.resolve()


@contextmanager
def _scratch(parent: Path, destination: Path) -> Iterator[Path]:
    """An empty folder on the file system of `parent`, with the permissions that a new one gets there."""
    with tempfile.TemporaryDirectory(prefix=".gpuopt-partial-", dir=parent, ignore_cleanup_errors=True) as private:
        Path(private, "new").mkdir()
        try:
            yield Path(private, "new")
        except Exception as error:  # safetensors and tokenizers pass the system's errors on as text
            if isinstance(error, OSError) or not (code := re.search(r"\(os error (\d+)\)", str(error))):
                raise
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(destination)) from error


def _settle(file: Path, destination: Path) -> None:
    """Put the bytes on the disk, so that no power cut leaves the new name without them."""
    if file.is_dir():
        for inner in file.iterdir():
            _settle(inner, destination / inner.name)
        return
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())
    # safetensors makes files that only their owner can read.
    mode = stat.S_IMODE(destination.stat().st_mode) if destination.exists() else file.parent.stat().st_mode & 0o666
    with suppress(OSError):  # some mounts have no permissions
        file.chmod(mode)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Gives a name to write to. That file replaces `path` in one step, unless the block raises."""
    with _scratch(path.parent, path) as scratch:
        yield scratch / path.name
        _settle(scratch / path.name, path)
        os.replace(scratch / path.name, path)


@contextmanager
def staged_directory(directory: Path, is_stale: Callable[[str], object], last: str) -> Iterator[Path]:
    """Gives a folder to write to. Its files go to `directory`, unless the block raises or writes none.

    Args:
        is_stale: Whether the file of this name must go even if nothing replaces it. A folder's ends in "/".
        last: The file without which the rest are not read. It leaves first and arrives last, so that a process that
            is killed in between leaves no mixture that can be loaded.
    """
    directory = target_of(directory)
    existing = next(folder for folder in (directory, *directory.parents) if folder.exists())
    with _scratch(existing, directory) as scratch:
        inner = scratch / directory.relative_to(existing)
        inner.mkdir(parents=True, exist_ok=True)
        yield inner
        new = sorted((file.name for file in inner.iterdir()), key=lambda name: (name == last, name))
        if not new:
            return
        for name in new:
            _settle(inner / name, directory / name)
        if existing == directory:
            old = _replaced(directory, new, is_stale)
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


def _replaced(directory: Path, new: list[str], is_stale: Callable[[str], object]) -> list[str]:
    old = []
    for path in sorted(directory.iterdir()):
        if path.is_dir() and is_stale(f"{path.name}/"):
            old.append(path.name)
        elif path.name in new or is_stale(path.name):
            if path.is_dir():
                raise IsADirectoryError(f"directory must hold no folder called {path.name}; got one in {directory}")
            old.append(path.name)
    return old


def _exchange(directory: Path, old: list[str], source: Path, new: list[str]) -> None:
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
