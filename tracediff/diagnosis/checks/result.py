"""What `check` reports."""

from dataclasses import dataclass

from tracediff.base.schema import pick_fields

ERROR, WARNING = "error", "warning"  # it will surely fail; it may cost accuracy
NOT_CHECKED = "not-checked"


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    node: str | None
    tensor: str | None
    evidence: str  # this layer's numbers
    advice: str  # what it means and what to change, the same for every repeat

    def to_dict(self) -> dict[str, object]:
        fields = pick_fields(self, "code", "severity", "node", "tensor")
        return fields | {"message": f"{self.evidence} {self.advice}"}


@dataclass(frozen=True)
class CheckResult:
    findings: list[Finding]
    scope: str  # what was looked at, so that no findings is not taken for more than it means

    def count(self, severity: str) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def to_dict(self) -> dict[str, object]:
        return {"schema": 1, "findings": [finding.to_dict() for finding in self.findings]}
