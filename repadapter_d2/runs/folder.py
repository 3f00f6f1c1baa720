"""The files of a run folder."""

import json
from pathlib import Path

from ..errors import UserError
from ..files import write_atomically
from .checkpoint import Checkpoint


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.merged = self.path / "merged"
        self.merged_best = self.path / "merged_best"
        self.best = self.path / "model_best.pth"
        self.final = self.path / "model_final.pth"
        #: Written last, so it marks a finished run.
        self.summary = self.path / "summary.json"
        self._tag = self.path / "last_checkpoint"

    def holds_a_run(self) -> bool:
        files = (self.config, self.metrics, self.merged, self._tag, *self.path.glob("model_*.pth"))
        return any(file.exists() for file in files)

    def last_checkpoint(self) -> Path | None:
        if self._tag.exists():
            path = self.path / self._tag.read_text().strip()
            if not path.is_file():
                raise UserError(f"{self._tag} names {path.name}, which is missing.")
            return path
        # A kill can fall between the first checkpoint and its tag.
        return self.final if self.final.exists() else max(self._periodic(), default=None)

    def add(self, checkpoint: Checkpoint, final: bool = False) -> Path:
        """Save and tag a checkpoint, and only then delete the oldest."""
        solver = checkpoint.cfg.SOLVER
        periodic = self.path / f"model_{checkpoint.step - 1:07d}.pth"
        path = self.final if final or checkpoint.step == solver.MAX_ITER else periodic
        checkpoint.save(path)
        write_atomically(self._tag, path.name)
        if solver.KEEP_CHECKPOINTS > 0:
            by_age = sorted(self._periodic(), key=lambda file: (file == path, file.stat().st_mtime))
            for old in by_age[: -solver.KEEP_CHECKPOINTS]:
                old.unlink()
        return path

    def read_metrics(self) -> list[dict[str, float]]:
        """The rows of metrics.json, less a last line that a kill cut short."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def rewind(self, step: int) -> None:
        """Forget what was recorded after `step`, where training starts again."""
        rows = [row for row in self.read_metrics() if row["iteration"] < step]
        write_atomically(self.metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self.summary.unlink(missing_ok=True)

    def _periodic(self) -> list[Path]:
        return list(self.path.glob("model_" + "[0-9]" * 7 + ".pth"))
