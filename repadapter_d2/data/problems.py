"""What the checker repaired or refused, grouped by kind."""

from collections import defaultdict

from ..utils.errors import UserError

EXAMPLES_PER_REFUSAL = 10


class Problems:
    """Collects problems, so that one run tells the user all of them."""

    def __init__(self) -> None:
        self.repaired: dict[str, list[str]] = defaultdict(list)
        self.refused: dict[str, list[str]] = defaultdict(list)

    def warn(self, kind: str, where: str) -> None:
        self.repaired[kind].append(where)

    def refuse(self, kind: str, where: str) -> None:
        self.refused[kind].append(where)

    def warnings(self) -> list[str]:
        """One line a kind, with a count and an example."""
        return [
            f"{kind} ({len(places)}): {'for example ' if len(places) > 1 else ''}{places[0]}"
            for kind, places in self.repaired.items()
        ]

    def raise_refusals(self) -> None:
        lines = []
        for kind, places in self.refused.items():
            lines.append(f"{kind} ({len(places)}):")
            lines += [f"  {place}" for place in places[:EXAMPLES_PER_REFUSAL]]
            if len(places) > EXAMPLES_PER_REFUSAL:
                lines.append(f"  and {len(places) - EXAMPLES_PER_REFUSAL} more")
        if lines:
            raise UserError("\n".join(["The data cannot be used as it is.", *lines]))
