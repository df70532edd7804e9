"""From what follows `local:` to a GGUF file on disk, by download and conversion if need be.

A file gets its final name only when it is whole, so whatever is found in the cache can be used
without asking the hub. All that is said to the user goes to standard error.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import constants, errors
from tqdm import tqdm

from clickpen.llm.errors import ModelError

import httpx2  # isort: skip (after the hub's client, which is the one to name if both are missing)

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", re.IGNORECASE)
_SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")
_TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
_WEIGHTS = re.compile(r"model[^/]*\.safetensors")


def locate(source: str) -> Path:
    """The GGUF file that `source` names. A file on disk wins over a name on the hub."""
    path = Path(source).expanduser()
    try:
        if path.is_file():
            return _checked(path.resolve())
        if not (named := _HUB_NAME.fullmatch(source)) or named[1].lower().endswith(".gguf"):
            raise ModelError(
                f"there is no model file {source!r}: give the path of a GGUF file, "
                "or OWNER/REPO or OWNER/REPO/FILE.gguf on huggingface.co"
            )
        repo, file = named.groups()
        return _checked(_downloaded(repo, file) if file else _converted(repo))
    except OSError as error:
        raise ModelError(f"cannot prepare the model {source}: {_line(error)}") from None


def _checked(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(
                f"{path} is not a GGUF file: give the path of one, or download it again"
            )
    return path


def _downloaded(repo: str, file: str) -> Path:
    names = [file]
    if split := _SPLIT.fullmatch(file):  # llama.cpp finds the other parts beside the first
        names = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]
    with _hub_errors(f"{repo}/{file}"):
        cached = [hub.try_to_load_from_cache(repo, name) for name in names]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0]))
        _, listed = _listing(repo)
        if not set(names).issubset(listed):
            raise _choose_a_file(repo, listed)
        _announce(repo, names, None)
        # By branch and not by commit, because only that leaves a record to find it by offline.
        paths = [hub.hf_hub_download(repo, name) for name in names]
        return Path(paths[0])


def _converted(repo: str) -> Path:
    owner, name = repo.split("/")
    target = constants.HF_ASSETS_CACHE / Path("clickpen", owner, name, "Q8_0.gguf")
    if target.exists():
        return target

    from clickpen.llm.local import convert

    with _hub_errors(repo):
        commit, listed = _listing(repo)
    weights = [file for file in listed if _WEIGHTS.fullmatch(file)]
    if not weights:
        raise _choose_a_file(repo, listed)

    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_suffix(".lock"))
    with _holding(lock, f"Waiting for another process to prepare {repo}."):
        if target.exists():
            return target
        try:
            with _hub_errors(repo):
                # The small files come first, so that a model we cannot convert costs no gigabytes.
                fetch = partial(hub.hf_hub_download, repo, revision=commit)
                folder = Path(fetch("config.json", tqdm_class=_Silent)).parent
                for file in _TOKENIZER.intersection(listed):
                    fetch(file, tqdm_class=_Silent)
                convert.check(folder)
                _announce(repo, weights, commit)
                shards = [Path(fetch(file)) for file in weights]
            size = _size(convert.size(shards))
            _say(f"Converting {repo}, once, to {size} in {target.parent}")
            convert.convert(folder, shards, target)
        except convert.Unsupported as error:
            raise ModelError(
                f"cannot convert {repo}: {error}. Use a GGUF file of it: local:OWNER/REPO/FILE.gguf"
            ) from None
    return target


class _Silent(tqdm):  # type: ignore[misc]
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


@contextmanager
def _holding(lock: FileLock, notice: str) -> Iterator[None]:
    try:
        held = lock.acquire(blocking=False)
    except TimeoutError:
        _say(notice)
        held = lock.acquire()
    with held:
        yield


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(f"{name} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except (
        errors.RepositoryNotFoundError,
        errors.RemoteEntryNotFoundError,
        errors.HFValidationError,
    ):
        raise ModelError(
            f"{name} is neither a file here nor on the hub: check the name, "
            "and set HF_TOKEN if it is private"
        ) from None
    except (httpx2.HTTPError, errors.DryRunError, OSError, RuntimeError) as error:
        raise ModelError(
            f"cannot download {name} ({_line(error)}): check the name, the connection to "
            "huggingface.co and the free disk space, or use local:FILE.gguf"
        ) from None


def _listing(repo: str) -> tuple[str | None, list[str]]:
    """The latest commit and its files. Unlike a download, this fails at once if offline."""
    info = hub.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _choose_a_file(repo: str, listed: list[str]) -> ModelError:
    ggufs = sorted(file for file in listed if file.endswith(".gguf"))
    if not ggufs:
        return ModelError(f"{repo} has no GGUF file: check the name, or choose another model")
    return ModelError(
        f"name one of the files in {repo}, as in local:{repo}/{ggufs[0]} "
        f"(it has {', '.join(ggufs[:20])}{', ...' * (len(ggufs) > 20)})"
    )


def _announce(repo: str, names: list[str], commit: str | None) -> None:
    files = [hub.hf_hub_download(repo, name, revision=commit, dry_run=True) for name in names]
    if size := sum(file.file_size or 0 for file in files if file.will_download):
        _say(f"Downloading {repo} ({_size(size)}), once, to {constants.HF_HUB_CACHE}")


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
