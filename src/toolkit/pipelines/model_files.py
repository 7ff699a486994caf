"""Find a model's files in a folder or on the Hub, or say why they cannot be had."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from ...core.errors import ConfigError
from .options import CHECKPOINT_SUFFIXES, SINGLE_FILE_ADVICE

_INDEXES = ("model_index.json", "modular_model_index.json")
_MODEL_CONFIG = "config.json"
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")
_WEIGHTS = re.compile(r"\w*model(?:-\d+-of-\d+)?(?:\.(\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)")
_REFUSALS = {
    **dict.fromkeys(
        (401, 403),
        "It is gated, private or misspelt; accept its licence on the Hub and run `hf auth login`",
    ),
    404: f"There is no such model or revision, or it has no {_INDEXES[0]}. A repository of "
    "single-file checkpoints needs a function of your own that calls from_single_file",
    429: "The Hub's rate limit was reached. Wait and try again, run `hf auth login` for a higher "
    "limit, or set HF_HUB_OFFLINE=1 to use what is already downloaded",
}


@cache
def read_model_index(
    source: str, revision: str | None = None, *, may_be_a_model: bool = False
) -> dict[str, Any]:
    """The components of a pipeline in a folder or on the Hub. A transformers model has none."""
    if not Path(source).is_dir() and source.endswith(CHECKPOINT_SUFFIXES):
        raise ConfigError(f"{source} names a single-file checkpoint. {SINGLE_FILE_ADVICE}")
    errors = []
    for file in (*_INDEXES, _MODEL_CONFIG) if may_be_a_model else _INDEXES:
        try:
            content = _read(source, file, revision)
        except ConfigError as error:
            if _status(error) not in (None, 404):  # the Hub would refuse the next file too
                raise
            errors.append(error)
            continue
        if file in _INDEXES and "_class_name" not in content:
            raise ConfigError(f"{source} is not a diffusers pipeline: {file} names no class")
        if file in _INDEXES or "model_type" in content:
            return content if file in _INDEXES else {}
    if not (Path(source) / _INDEXES[0]).exists():
        for path in sorted(Path(source).glob("*")):
            if path.suffix in CHECKPOINT_SUFFIXES:
                raise ConfigError(
                    f"{source} is not a diffusers pipeline, as it has no {_INDEXES[0]}. "
                    f"Is {path.name} a single-file checkpoint? {SINGLE_FILE_ADVICE}"
                )
    raise errors[0]


def configuration_folder(source: str, revision: str | None) -> Path:
    """A folder with all but the weights."""
    if _is_folder(source):
        return Path(source)
    from huggingface_hub import snapshot_download

    patterns = [f"*{suffix}" for suffix in _SMALL_FILES]
    with hub_errors(source):
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns))


def find_variant(
    source: str, revision: str | None, folders: Collection[str], asked: str | None = None
) -> str | None:
    """The variant to load from these subfolders: the one asked for, or the only one there is."""
    files, hub_error = _list_files(source, revision)
    variants: dict[str, set[str | None]] = {}
    for folder in sorted(folders):
        # The oldest pipelines have their one model at the top.
        place = folder if any(str(file.parent) == folder for file in files) else "."
        inside = [file.name for file in files if str(file.parent) == place]
        if all(name.endswith(_SMALL_FILES) for name in inside):
            lacks = f"{source} has no weights" + (f" for {folder}" if folder != "." else "")
            if hub_error:
                raise ConfigError(f"{lacks} in the local cache: {hub_problem(hub_error)}")
            raise ConfigError(f"{lacks}; pass --weights random to run without them")
        if matches := [match for name in inside if (match := _WEIGHTS.fullmatch(name))]:
            variants[folder] = {match[1] for match in matches}
    everywhere = set().union(*variants.values())
    # diffusers takes the plain files of a component that lacks the variant.
    usable = {v for v in everywhere if all({v, None} & found for found in variants.values())}
    if asked in usable or not variants:
        return asked
    if asked is None and len(usable) == 1:
        return usable.pop()
    choices = ", ".join(sorted(variant or "none" for variant in usable or everywhere))
    problem = f"no complete variant {asked!r}" if asked else "no complete set of plain weights"
    raise ConfigError(f"{source} has {problem}; set workload.variant. It has: {choices}")


def find_lora(lora: str) -> tuple[str, str]:
    """The folder or repository of a LoRA, and its file in there."""
    path, parts = Path(lora), lora.split("/")
    if path.is_file():
        return str(path.parent), path.name
    if not path.is_dir():
        names_a_file = lora.endswith(CHECKPOINT_SUFFIXES)
        if lora.startswith(("/", ".")) or (len(parts) < 3 if names_a_file else len(parts) != 2):
            raise ConfigError(f"lora: there is nothing at {lora}, and it is no Hub name")
        if names_a_file:
            repository, name = "/".join(parts[:2]), "/".join(parts[2:])
            files, hub_error = _list_files(repository, None)
            if PurePosixPath(name) in files:
                return repository, name
            cause = hub_problem(hub_error) if hub_error else f"{repository} has no such file"
            raise ConfigError(f"lora: cannot load {lora}: {cause}")
    files, hub_error = _list_files(lora, None)
    for suffix in (".safetensors", ".bin"):
        found = [file for file in files if file.suffix == suffix]
        # A training run leaves its checkpoints in subfolders, and its result at the top.
        names = sorted(map(str, [file for file in found if len(file.parts) == 1] or found))
        if len(names) == 1:
            return lora, names[0]
        if names:
            raise ConfigError(
                f"lora: {lora} holds several LoRAs: {', '.join(names)}. "
                f"Name one, as in {lora.rstrip('/')}/{names[0]}"
            )
    cause = hub_problem(hub_error) if hub_error else "it has no .safetensors or .bin file"
    raise ConfigError(f"lora: cannot load {lora}: {cause}")


@contextmanager
def hub_errors(source: str) -> Iterator[None]:
    """Name the cause of a failed download, which the libraries wrap in errors of their own."""
    try:
        yield
    except Exception as error:
        is_of_the_hub = (type(e).__module__.startswith("huggingface_hub") for e in _causes(error))
        if Path(source).is_dir() or not (_status(error) or any(is_of_the_hub)):
            raise
        raise _unavailable(source, error) from error


def hub_problem(error: BaseException) -> str:
    from huggingface_hub import constants

    if (status := _status(error)) in _REFUSALS:
        return f"HTTP {status}. {_REFUSALS[status]}"
    if constants.HF_HUB_OFFLINE:
        return (
            "offline mode is on (HF_HUB_OFFLINE), and the files have not been downloaded. "
            "Unset that variable, or give a folder"
        )
    return " ".join(str(error).split())


def _is_folder(source: str) -> bool:
    """If not, it is a name on the Hub."""
    if source.startswith(("/", ".")) and not Path(source).is_dir():
        raise ConfigError(f"there is no folder {source}")
    return Path(source).is_dir()


def _read(source: str, file: str, revision: str | None) -> dict[str, Any]:
    if _is_folder(source):
        path = Path(source) / file
    else:
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(source, file, revision=revision))
        except Exception as error:
            raise _unavailable(source, error) from error
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{source} is not a diffusers pipeline: {error}") from None


def _list_files(source: str, revision: str | None) -> tuple[list[PurePosixPath], Exception | None]:
    """If the Hub does not answer, the files that the libraries would find in the cache, and why."""
    folder, hub_error = Path(source), None
    if not _is_folder(source):
        from huggingface_hub import list_repo_files

        try:
            return list(map(PurePosixPath, list_repo_files(source, revision=revision))), None
        except Exception as error:
            folder, hub_error = _cached_snapshot(source, revision or "main"), error
    # One level at a time, since `rglob` does not follow a linked component folder.
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return [PurePosixPath(path.relative_to(folder)) for path in paths], hub_error


def _cached_snapshot(repository: str, revision: str) -> Path:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with suppress(OSError):  # a commit's hash has no entry there
        revision = (folder / "refs" / revision).read_text().strip()
    return folder / "snapshots" / revision


def _unavailable(source: str, error: BaseException) -> ConfigError:
    return ConfigError(f"cannot get {source} from the Hub: {hub_problem(error)}")


def _status(error: BaseException) -> int | None:
    """A refusal can surface as "check your connection", with its status only on the cause."""
    statuses = (getattr(getattr(e, "response", None), "status_code", None) for e in _causes(error))
    return next(filter(None, statuses), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
