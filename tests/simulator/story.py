"""What every kind of story has: a world, counts of what happened, and the rules that were broken."""

from collections import Counter

CALM, LOSSY = "no fault", "packet loss"


class Story:
    """One seed's scenario. `play` runs it, and either calls `violated` or fails an assertion that names the rule."""

    NODES = ()  # The numbers of nodes to choose from.
    SPARES = 0  # Further machines, which can replace a node.
    DELAYS_S = (0.002, 0.03)  # The longest delays of a packet to choose from.
    IS_OFTEN_LOSSY = False  # The network may lose packets from the start. Other stories decide that for each episode.

    def __init__(self, world, nodes):
        self.world, self.rng, self.wait, self.after = world, world.rng, world.timeline.run, world.timeline.after
        self.machines, self.spares = world.machines[:nodes], world.machines[nodes:]
        self.episode = LOSSY if world.network.loss else "no packet loss"  # What is counted is counted under this.
        self.counts, self.violations = Counter(), []

    @classmethod
    def choose_cluster(cls, rng):
        """Return a number of nodes, and the options of their network."""
        nodes, network = rng.choice(cls.NODES), {}
        if cls.IS_OFTEN_LOSSY:
            network["loss"] = rng.choice([0, 0, 0.05, 0.3])
        network |= {"duplication": rng.choice([0, 0.2]), "delay_s": (0.0002, rng.choice(cls.DELAYS_S))}
        if cls.IS_OFTEN_LOSSY:
            network["straggling"] = rng.choice([0, 0, 0.05])
        return nodes, network

    def patches(self):
        """Return the context managers within which the story is played."""
        return []

    def play(self):
        raise NotImplementedError

    def count(self, what, number=1):
        self.counts[self.episode, what] += number

    def violated(self, rule, detail=""):
        self.world.log(f"VIOLATED {rule} {detail}")
        if rule not in self.violations:
            self.violations.append(rule)
            self.count(rule)

    def do(self, choices):
        action = self.rng.choice(choices)
        self.world.log(action.__name__)
        self.count(action.__name__.replace("_", " "))
        return action()
