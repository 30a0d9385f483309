"""Keeps debug runs apart from real ones, and lets `debug=nan` start from a real checkpoint."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from twinstep.config.buckets import in_bucket
from twinstep.config.schema import Config
from twinstep.errors import UsageError, listing
from twinstep.runs import continuation, identity
from twinstep.runs.checkpoints import FolderStore
from twinstep.runs.folder import RunFolder


@dataclass(frozen=True)
class Branch:
    """Names the checkpoint of a real run that a new debug run continues from."""

    source: RunFolder
    step: int

    def begin(self, config: Config, run: RunFolder) -> None:
        """Lets a newly queued run inherit the checkpoint, which it then reads and never changes."""
        source = self.source.state()
        homes = source.inherited_checkpoints | {source.checkpoint_home: self.step}
        with run.editing() as state:
            state.step = state.checkpoint = self.step
            state.inherited_checkpoints = {
                home if in_bucket(home) else str(self.source.path / home): min(last, self.step)
                for home, last in homes.items()
            }
            state.format_version, state.data = source.format_version, source.data
            state.inputs = source.inputs
            state.kept_lengths = continuation.kept_lengths(config, self.source)
        if self.source.metrics_file.exists():
            shutil.copyfile(self.source.metrics_file, run.metrics_file)


def placed(config: Config) -> tuple[Config, Branch | None]:
    """Returns a debug command's config, with a folder where it has work to do and harms nothing."""
    named = RunFolder(Path(config.run.dir)) if config.run.dir else None
    if named and named.exists() and not named.state().settings.get("debug"):
        branch = _branch(config, named) if config.debug == "nan" and not config.run.fresh else None
        beside = f"{named.path}.debug-{config.debug}"
        settings = replace(config.run, dir=beside, fresh=True, resume_from=None)
        return replace(config, run=settings), branch
    if not config.run.resume_from and _is_over(config, identity.choose_folder(config)):
        return replace(config, run=replace(config.run, fresh=True)), None
    return config, None


def _branch(config: Config, source: RunFolder) -> Branch | None:
    steps, wanted = FolderStore(source).all(), config.run.resume_from
    if wanted and wanted not in steps:
        raise UsageError(
            f"run.resume_from={wanted}, but {source} has checkpoints only at: "
            f"{listing(steps) or 'none'}."
        )
    step = wanted or max(steps, default=0)
    changes = identity.differences(config, source)
    others = {k: v for k, v in changes.items() if k not in ("debug", identity.LENGTH_KEY)}
    if step and others and not config.run.accept_changes:
        raise UsageError(
            f"{source} was trained with other settings:{identity.describe(others)}\nGive those, "
            "or add run.accept_changes=true to continue with the new ones."
        )
    state = source.state()
    is_last = step == state.steps and identity.LENGTH_KEY not in changes
    if is_last or (state.stopped_early and step == state.step):
        raise UsageError(
            f"{source} has no steps left after its checkpoint at step {step}. Choose an earlier "
            f"one with run.resume_from= (it has: {listing(steps)}), or start from step 0 with "
            "run.fresh=true."
        )
    return Branch(source, step) if step else None


def _is_over(config: Config, run: RunFolder) -> bool:
    """Says whether the command should start again, and not continue this debug run."""
    if not run.exists():
        return False
    if identity.differences(config, run):
        return not config.run.accept_changes
    status = run.state().status
    if config.debug == "fast" and status == "failed":
        return True
    return not continuation.has_work_left(config, run)
