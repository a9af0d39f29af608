"""Copy a run for publication, upload it to the Hugging Face Hub, and download one."""

import json
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lm.card import redact_card, strip_local_path
from lm.errors import UserError, get_first_line
from lm.files import write_atomically
from lm.hub_client import use_download_client
from lm.provenance import LOCAL, SOURCES_KEY, get_sources
from lm.runs import CARD, CONFIG, METRICS, PAIRS, TOKENIZER, WEIGHTS, Run, RunRecord
from lm.text.hub import HUB_ID, is_hub_id
from lm.text.sources import SAMPLE
from lm.training.options import PATH_OPTIONS, TINYSTORIES, Flags

SHARED_FILES = (CONFIG, WEIGHTS, TOKENIZER, PAIRS, METRICS, CARD)
PRIVATE_DATA_HINT = (
    "The weights and tokenizer may reveal local or private training data; only --public allows "
    "them in a public repository."
)
Visibility = Literal["auto", "private", "public"]

log = logging.getLogger(__name__)


def redact_record(
    record: RunRecord, public_models: Collection[str] = (), keep_columns: bool = False
) -> RunRecord:
    """Return the record without the names of the user's files, directories and columns.

    A name stays only if it is known to be public. Others become placeholders, such as INIT_FROM.
    """
    settings, data = record.settings, dict(record.data)
    source = settings.get("data") or ""
    # The origin of a local file or directory is only the last part of its path.
    is_public = source in (SAMPLE, TINYSTORIES) or (is_hub_id(source) and source == data["origin"])
    public = {*public_models, *([source] if is_public else [])}
    changes: dict[str, Any] = {
        option: option.upper()
        for option in PATH_OPTIONS
        if (name := settings.get(option)) and name not in public and not _was_downloaded(name)
    }
    if record.kind == "stories" and not is_public:
        data["origin"] = "text that is not published"
    if not (is_public or keep_columns):
        changes |= {option: None for option in settings if option.endswith("_column")}
    settings = settings | changes
    if SOURCES_KEY in data:  # an ancestor's repository may be private, so only these are named
        named = {str(settings.get(option)).partition(":")[0] for option in PATH_OPTIONS}
        sources = {name if name.partition(":")[2] in named else LOCAL for name in data[SOURCES_KEY]}
        data[SOURCES_KEY] = sorted(sources)
    return replace(record, settings=settings, data=data)


def _was_downloaded(name: str) -> bool:
    """Return whether the Hub's cache has this model. A relative path can look like its id."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # it is not a valid id
        cached = (try_to_load_from_cache(name, file) for file in (CONFIG, TOKENIZER))
        return is_hub_id(name) and any(isinstance(path, str) for path in cached)
    return False


def copy_for_sharing(run: Run, directory: Path, record: RunRecord, files: Mapping[str, str]) -> Run:
    """Copy a run's weights, tokenizer, metrics and card, with `record`'s settings and data.

    `files` are written beside them. The JSON is edited directly, so the copy keeps its format and
    no user class is imported.
    """
    directory.mkdir(parents=True)
    for name in (WEIGHTS, TOKENIZER, METRICS):
        if (run.directory / name).exists():
            shutil.copyfile(run.directory / name, directory / name)
    for name, content in files.items():
        write_atomically(directory / name, content)
    fields = json.loads((run.directory / CONFIG).read_bytes())
    private_settings = run.record.settings
    for name, value in record.settings.items():
        if value != private_settings[name]:
            fields["settings"][name] = value
    fields["data"] |= {key: x for key, x in record.data.items() if x != run.record.data.get(key)}
    write_atomically(directory / CONFIG, json.dumps(fields, indent=2) + "\n")
    if (run.directory / CARD).exists():
        card = (run.directory / CARD).read_text("utf-8")
        write_atomically(directory / CARD, redact_card(card, record, directory.name))
    return Run.open(directory)


def list_upload(directory: Path, summarized: Collection[str] = ()) -> None:
    """Log each file with its size. A subdirectory that is in `summarized` gets one line."""
    lines = ["The upload holds:"]
    for entry in sorted(directory.iterdir()):
        files = sorted(filter(Path.is_file, [entry, *entry.rglob("*")]))
        sizes = {file.relative_to(directory).as_posix(): file.stat().st_size for file in files}
        if entry.name in summarized:
            sizes = {f"{entry.name}/ ({len(files):,} of randombody's files)": sum(sizes.values())}
        lines += [f"{size:>13,} bytes  {name}" for name, size in sizes.items()]
    log.info("\n".join(lines))


def strip_local_paths(flags: Flags) -> Flags:
    """Return the flags with each local path shortened to its last part."""
    return flags | {name: strip_local_path(flags[name]) for name in PATH_OPTIONS if flags.get(name)}


def parse_visibility(private: bool, public: bool) -> Visibility:
    """Return the visibility that --private or --public requests."""
    if private and public:
        raise UserError("--private contradicts --public. Give at most one of them.")
    return "private" if private else "public" if public else "auto"


def create_repo(
    api: Any,
    name: str,
    kind: str,
    visibility: Visibility,
    records: Iterable[RunRecord],
    **settings: str,
) -> str:
    """Create the repository for the runs in `records` unless it exists, and return its URL.

    With `visibility` "auto", it must be private unless every source of those runs is public.
    """
    sources = {source for record in records for source in get_sources(record)}
    is_restricted = visibility == "auto" and not all(_is_public_source(api, s) for s in sources)
    private = True if is_restricted else {"private": True, "public": False}.get(visibility)
    url = api.create_repo(name, repo_type=kind, private=private, exist_ok=True, **settings)
    if private is not None and private != bool(api.repo_info(name, repo_type=kind).private):
        actual, expected = ("public", "private") if private else ("private", "public")
        raise UserError(
            f"{name} exists and is {actual}. Make it {expected} on the Hub, or choose another name."
            + (f" {PRIVATE_DATA_HINT}" if is_restricted else "")
        )
    if is_restricted:
        log.info(f"{name} is private. {PRIVATE_DATA_HINT}")
    return str(url)


def _is_public_source(api: Any, source: str) -> bool:
    """Return whether the Hub confirms that `source` is readable without a token."""
    if source == LOCAL:
        return False
    kind, _, repo_id = source.partition(":")
    try:
        info = api.repo_info(repo_id, repo_type=kind, token=False)
    except Exception:  # the Hub client's errors share no base class
        return False
    return not (info.private or info.gated)


def push(directory: Path, name: str, visibility: Visibility = "auto") -> str:
    """Upload a copy that was made for sharing in place of any previous run, and return its URL."""
    with get_authenticated_api(name) as api:
        url = create_repo(api, name, "model", visibility, [Run.open(directory).record])
        list_upload(directory)
        api.upload_folder(
            repo_id=name,
            folder_path=directory,
            delete_patterns=list(SHARED_FILES),
            commit_message="Upload a randombody run",
        )
    return url


def download_run(name: str) -> Path:
    """Download a run, never any code, and return its directory. Offline, use the cached copy."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars(), use_download_client():
            return Path(snapshot_download(name, allow_patterns=list(SHARED_FILES)))
    except Exception as error:  # the Hub client's errors share no base class
        raise UserError(
            f"There is no run directory {name}, and its download failed: {get_hub_error(error)}."
        ) from error


def require_hub_id(name: str) -> None:
    if not HUB_ID.fullmatch(name):
        raise UserError(f"A name on the Hub is OWNER/NAME, such as you/my-stories, not {name!r}.")


@contextmanager
def get_authenticated_api(
    name: str, on_payment: str = "Check the account's plan."
) -> Iterator[Any]:
    """Yield a logged-in `HfApi`, and turn each of its errors into a `UserError`."""
    from huggingface_hub import HfApi, get_token

    require_hub_id(name)
    login_advice = "Run `hf auth login` with a token that may write, or set HF_TOKEN."
    if not get_token():
        raise UserError(f"There is no Hugging Face token. {login_advice}")
    try:
        yield HfApi()
    except UserError:
        raise
    except Exception as error:
        advice = {
            401: f"The Hub does not accept your token. {login_advice}",
            402: on_payment,
            403: f"Your token needs write access, and {name.partition('/')[0]} must be you or one "
            "of your organisations.",
        }
        status = getattr(getattr(error, "response", None), "status_code", 0)
        message = f"Could not upload {name}: {get_hub_error(error)}. {advice.get(status, '')}"
        raise UserError(message.rstrip()) from error


def get_hub_error(error: BaseException) -> str:
    """Return the Hub's own words for a failure, even if the client has wrapped them in an error."""
    from huggingface_hub.errors import HfHubHTTPError

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, HfHubHTTPError):
            reason = cause.server_message or cause.response.reason_phrase
            return f"{' '.join(reason.split()).rstrip('.')} (HTTP {cause.response.status_code})"
        cause = cause.__cause__
    return get_first_line(error)
