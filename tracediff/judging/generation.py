"""What a candidate keeps of the text that the reference generates."""

from dataclasses import dataclass

from tracediff.base.errors import pluralize


@dataclass(frozen=True)
class Parting:
    """Both texts, around the first token at which they differ."""

    sample: str
    token: int  # in the answer, from 0
    reference: str
    candidate: str


@dataclass(frozen=True, kw_only=True)
class Generation:
    prompts: int
    tokens: int
    kept: float  # step by step, on the candidate's own cache
    kl: float  # in nats a token
    kept_at_once: float  # in one run over prompt and answer, as the layers are traced
    kl_at_once: float
    is_sound: bool
    has_template: bool
    texts: list[Parting]

    @property
    def depends_on_steps(self) -> bool:
        """Whether one run misleads, by over 2 points or by half of the KL."""
        low, high = sorted((self.kl, self.kl_at_once))
        return abs(self.kept - self.kept_at_once) > max(0.02, 1.5 / self.tokens) or high > 1.5 * low + 1e-4

    def describe(self) -> str:
        return (
            f"{self.kept:.1%} of {pluralize(self.tokens, 'generated token')} are kept, with a KL of {self.kl:.2g}, "
            f"and the texts part in {len(self.texts) or 'none'} of {pluralize(self.prompts, 'answer')}."
        )
