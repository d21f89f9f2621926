"""What the checkers found."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    corrupt: int = 0  # runs, or requests, that read wrong bytes
    races: int = 0
    leaked_pages: int = 0
    hung: int = 0  # requests that never ended, and aborts that a revocable link left waiting on a stalled peer
    story: list[str] = field(default_factory=list)  # of the first failure

    @property
    def clean(self) -> bool:
        return not (self.corrupt or self.races or self.leaked_pages or self.hung)

    def add(self, other: "Findings") -> None:
        if other.story and (not self.story or (other.corrupt and not self.corrupt)):
            self.story = other.story
        self.corrupt += other.corrupt
        self.races += other.races
        self.leaked_pages += other.leaked_pages
        self.hung += other.hung

    def counts(self) -> dict[str, int]:
        return {"corrupt": self.corrupt, "races": self.races, "leaked_pages": self.leaked_pages, "hung": self.hung}
