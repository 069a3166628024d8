"""Adds up the results of many seeds, and formats them."""

from collections import Counter, defaultdict

# A seed that breaks several rules counts under the first of these that applies. Each rule's text begins with one.
_FAILURES = {
    "safety": "unsafe",
    "error": "raised an error",
    "liveness": "failed only liveness",
    "blame": "failed only blame",
}


class Totals:
    """The results of consecutive seeds, from `first` on."""

    def __init__(self, first):
        self._first, self._cpu_s = first, Counter()
        self._seeds, self._counts = Counter(), defaultdict(Counter)  # By kind of story.
        self.failed = Counter()

    @property
    def seeds(self):
        return self._seeds.total()

    def add(self, result):
        self._seeds[result.kind] += 1
        self._cpu_s[result.kind] += result.cpu_s
        self._counts[result.kind].update(result.counts)
        if result.violations:
            self.failed[min((rule.partition(":")[0] for rule in result.violations), key=list(_FAILURES).index)] += 1

    def summary(self):
        failures = ", ".join(f"{self.failed[name]} {text}" for name, text in _FAILURES.items())
        seeds = f"Seeds {self._first} to {self._first + self.seeds - 1}: {self.seeds - self.failed.total()} passed"
        return f"{seeds}, {failures}. {self._cpu_s.total() / max(self.seeds, 1):.3f} s of CPU a seed"

    def tables(self):
        """Yield a Markdown table for each kind of story, with a column for each kind of episode."""
        for kind, counts in sorted(self._counts.items()):
            episodes = sorted({episode for episode, _ in counts})
            title = f"{kind}: {self._seeds[kind]} seeds, {self._cpu_s[kind] / self._seeds[kind]:.2f} s each"
            lines = [f"| {title} | {' | '.join(episodes)} | all |", f"{'|---' * (len(episodes) + 2)}|"]
            for row in sorted({row for _, row in counts}):
                numbers = [counts[episode, row] for episode in episodes]
                lines.append(f"| {row} | {' | '.join(map(str, numbers))} | {sum(numbers)} |")
            yield "\n".join(lines)
