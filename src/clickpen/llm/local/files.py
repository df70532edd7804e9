"""Resolves the source after `local:` to a GGUF file on disk, downloading and converting if needed.

A file gets its final name only when it is complete, so a cached file can be used without asking the
hub. All messages to the user go to standard error.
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

import httpx2  # isort: skip (if both are missing, the error should name huggingface_hub)

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", re.IGNORECASE)
_SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")
_TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
_WEIGHTS = re.compile(r"model[^/]*\.safetensors")


def locate(source: str) -> Path:
    """Return the GGUF file that `source` names. A file on disk wins over a name on the hub."""
    path = Path(source).expanduser()
    try:
        if path.is_file():
            return _check_gguf(path.resolve())
        if not (match := _HUB_NAME.fullmatch(source)) or match[1].lower().endswith(".gguf"):
            raise ModelError(
                f"there is no model file {source!r}: give the path of a GGUF file, "
                "or OWNER/REPO or OWNER/REPO/FILE.gguf on huggingface.co"
            )
        repo, file = match.groups()
        return _check_gguf(_download(repo, file) if file else _download_and_convert(repo))
    except OSError as error:
        raise ModelError(f"cannot prepare the model {source}: {_first_line(error)}") from None


def _check_gguf(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            advice = "give the path of one, or download it again"
            raise ModelError(f"{path} is not a GGUF file: {advice}")
    return path


def _download(repo: str, file: str) -> Path:
    names = [file]
    if split := _SPLIT.fullmatch(file):  # llama.cpp looks for the other parts beside the first.
        names = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]
    with _hub_errors(f"{repo}/{file}"):
        cached = [hub.try_to_load_from_cache(repo, name) for name in names]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0]))
        _, repo_files = _list_files(repo)
        if not set(names).issubset(repo_files):
            raise _no_such_file(repo, repo_files)
        _announce_download(repo, names, None)
        # Download by branch, not by commit: only then can the cache find the file offline.
        paths = [hub.hf_hub_download(repo, name) for name in names]
        return Path(paths[0])


def _download_and_convert(repo: str) -> Path:
    owner, name = repo.split("/")
    target = constants.HF_ASSETS_CACHE / Path("clickpen", owner, name, "Q8_0.gguf")
    if target.exists():
        return target

    from clickpen.llm.local import convert

    with _hub_errors(repo):
        commit, repo_files = _list_files(repo)
    weights = [file for file in repo_files if _WEIGHTS.fullmatch(file)]
    if not weights:
        raise _no_such_file(repo, repo_files)

    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_suffix(".lock"))
    try:
        held = lock.acquire(blocking=False)
    except TimeoutError:
        _notify(f"Waiting for another process to prepare {repo}.")
        held = lock.acquire()
    with held:
        if target.exists():
            return target
        try:
            with _hub_errors(repo):
                # Check the small files first, so that an unsupported model costs no large download.
                fetch = partial(hub.hf_hub_download, repo, revision=commit)
                folder = Path(fetch("config.json", tqdm_class=_SilentProgress)).parent
                for file in _TOKENIZER.intersection(repo_files):
                    fetch(file, tqdm_class=_SilentProgress)
                convert.check(folder)
                _announce_download(repo, weights, commit)
                shards = [Path(fetch(file)) for file in weights]
            size = _format_size(convert.size(shards))
            _notify(f"Converting {repo}, once, to {size} in {target.parent}")
            convert.convert(folder, shards, target)
        except convert.UnsupportedModel as error:
            raise ModelError(
                f"cannot convert {repo}: {error}. Use a GGUF file of it: local:OWNER/REPO/FILE.gguf"
            ) from None
    return target


class _SilentProgress(tqdm):  # type: ignore[misc]
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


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
            f"cannot download {name} ({_first_line(error)}): check the name, the connection to "
            "huggingface.co and the free disk space, or use local:FILE.gguf"
        ) from None


def _list_files(repo: str) -> tuple[str | None, list[str]]:
    """Return the latest commit and its files. Unlike a download, this fails at once if offline."""
    info = hub.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _no_such_file(repo: str, repo_files: list[str]) -> ModelError:
    ggufs = sorted(file for file in repo_files if file.endswith(".gguf"))
    if not ggufs:
        return ModelError(f"{repo} has no GGUF file: check the name, or choose another model")
    return ModelError(
        f"name one of the files in {repo}, as in local:{repo}/{ggufs[0]} "
        f"(it has {', '.join(ggufs[:20])}{', ...' if len(ggufs) > 20 else ''})"
    )


def _announce_download(repo: str, names: list[str], commit: str | None) -> None:
    files = [hub.hf_hub_download(repo, name, revision=commit, dry_run=True) for name in names]
    if size := sum(file.file_size or 0 for file in files if file.will_download):
        _notify(f"Downloading {repo} ({_format_size(size)}), once, to {constants.HF_HUB_CACHE}")


def _format_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def _notify(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
