"""Downloads from the Hugging Face Hub only the files that a repository's layout names."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from shoal_launcher import logs
from shoal_launcher.errors import LaunchError
from shoal_launcher.models.layouts import (
    RepositoryLayout,
    Snapshot,
    matching,
    read_json,
    weight_files,
)
from shoal_launcher.settings.declarations import Settings

LOOKUP_SECONDS = 10
_DOWNLOADS_AT_ONCE = 8

logger = logging.getLogger(__name__)


class Repository:
    """A model or an adapter on the Hub, at one revision."""

    def __init__(
        self, name: str, revision: str | None, layout: RepositoryLayout, settings: Settings
    ) -> None:
        self._name = name
        self._revision = revision
        self._layout = layout
        self._cache = settings.huggingface_hub_cache
        # huggingface_hub itself reads HF_TOKEN, HUGGING_FACE_HUB_TOKEN and a saved login.
        self._token = None if os.environ.get("HF_TOKEN") else os.environ.get("HF_API_TOKEN") or None
        # The library's own handler would bypass our log format.
        logging.getLogger("huggingface_hub").handlers.clear()
        if logs.wants_json(settings):
            disable_progress_bars()

    def fetch(self, check: Callable[[dict[str, Any]], None]) -> Snapshot:
        """Downloads the revision's latest files, or falls back to the cache if that fails.

        `check` is given the config before any weights are downloaded, and may raise to refuse it.
        """
        try:
            info = huggingface_hub.model_info(
                self._name, revision=self._revision, token=self._token, timeout=LOOKUP_SECONDS
            )
        except (errors.HFValidationError, errors.RevisionNotFoundError) as error:
            raise LaunchError(self._explain(error)) from None
        except Exception as error:  # the types of network errors vary with the library's version
            return self._from_cache(error, check)

        names = [file.rfilename for file in info.siblings or []]
        entry = self._weights_entry(names)
        indexes = [entry] if entry and entry.endswith(".json") else []
        small = matching(names, [self._layout.config, *self._layout.extras, *indexes])
        try:
            self._download(small, info.sha)
            config = self._file(self._layout.config, info.sha)
            check(read_json(config))
            if entry:
                self._download(weight_files(config.parent, entry), info.sha)
            # Downloading by the revision's name makes the cache record which commit that name
            # means, which an offline start needs. It is done last, so that after a failed download
            # the name still points to the previous, complete commit.
            if self._cached(self._layout.config, self._revision) != config:
                self._file(self._layout.config, self._revision)
        except LaunchError:
            raise
        except Exception as error:
            return self._from_cache(error, check)
        return Snapshot(config.parent, config.parent.name, info.pipeline_tag)

    def _weights_entry(self, names: Sequence[str]) -> str | None:
        """The weight file or index to use. Raises if the repository lacks a required file."""
        layout = self._layout
        entry = next((name for name in layout.weights if name in names), None)
        if layout.config not in names or (layout.weights and entry is None):
            missing = layout.weights[0] if layout.config in names else layout.config
            raise LaunchError(
                f"{self._name} is no {layout.kind} that Shoal can read: it has no {missing}"
            )
        return entry

    def _cached(self, name: str, revision: str | None) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self._name, name, self._cache, revision)
        return Path(path) if isinstance(path, str) else None

    def _download(self, names: Sequence[str], sha: str | None) -> None:
        """Downloads the files that are not cached.

        snapshot_download is avoided because it lists the repository again, with no timeout.
        """
        if missing := [name for name in names if not self._cached(name, sha)]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            logger.info("Downloading %s%s from %s", missing[0], more, self._name)
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
                list(pool.map(lambda name: self._file(name, sha), missing))

    def _file(self, name: str, revision: str | None) -> Path:
        path = huggingface_hub.hf_hub_download(
            self._name, name, revision=revision, cache_dir=self._cache, token=self._token
        )
        return Path(path)

    def _from_cache(self, error: Exception, check: Callable[[dict[str, Any]], None]) -> Snapshot:
        """Uses the cached files after the Hub failed with `error`. Raises if any is missing."""
        config = self._cached(self._layout.config, self._revision)
        if config is None:
            raise LaunchError(self._explain(error))
        folder = config.parent
        if self._layout.weights:
            entries = [name for name in self._layout.weights if (folder / name).exists()]
            for name in weight_files(folder, entries[0]) if entries else self._layout.weights[:1]:
                if not (folder / name).exists():
                    raise LaunchError(f"the cache lacks {name}, and {self._explain(error)}")
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning("Using the cached files: %s", self._explain(error))
        check(read_json(config))
        return Snapshot(folder, folder.name)

    def _explain(self, error: Exception) -> str:
        """A message for the user, chosen by the error's type or HTTP status."""
        what = f"{self._layout.kind} {self._name}"
        if isinstance(error, errors.LocalEntryNotFoundError | errors.GatedRepoError):
            causes = (error, error.__cause__)
            if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
                return (
                    f"{what} is gated: accept its terms at https://huggingface.co/{self._name} "
                    "and set HF_TOKEN to a token of that account"
                )
        match error:
            case errors.HFValidationError():
                return f"{what} is neither a folder nor a Hub id of the form OWNER/NAME"
            case errors.RevisionNotFoundError():
                return f"{what} has no revision {self._revision}: give a branch, tag or commit"
            case errors.RepositoryNotFoundError():
                return (
                    f"{what} is neither a folder nor on the Hub: "
                    "check the spelling, or set HF_TOKEN if it is private"
                )
            case errors.OfflineModeIsEnabled():
                at = f" at revision {self._revision}" if self._revision else ""
                return f"{what}{at} cannot be downloaded while HF_HUB_OFFLINE is set"
            case errors.HfHubHTTPError():
                return (
                    f"the Hub answered {error.response.status_code} for {what}: "
                    "check the spelling and HF_TOKEN, or try again later"
                )
        first_line = str(error).strip().partition("\n")[0]
        return f"{what} cannot be downloaded: {first_line or type(error).__name__}"
