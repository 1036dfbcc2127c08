"""The evidence, with the few facts that follow from it and that both the verdict's rules and its sentences need."""

from dataclasses import dataclass

from tracediff.base import thresholds
from tracediff.diagnosis.evidence import Evidence


@dataclass(frozen=True)
class Case(Evidence):
    snr_db: float | None  # of the worst output metric
    culprits: list[str]
    unscored: list[str]  # judged outputs that could not be compared

    @property
    def is_sound(self) -> bool:
        if (task := self.stats.assess_task(self.setup.judge)) and task.status != "inconclusive":
            return task.status == "ok"
        least = thresholds.SURELY_OK_DB if self.culprits else thresholds.OK_DB
        return (self.snr_db or 0) >= least and self.stats.score.agrees
