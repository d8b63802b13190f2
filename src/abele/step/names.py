"""The names of a step's slots. A kind comes first, so no name of the user's can clash with one."""

SEED = "seed"
DRAWS = "draws"
"""How many micro-batches have drawn random numbers."""
ROUNDINGS = "roundings"
"""How many updates have been rounded stochastically."""
REPLICA = "replica"
POSITION = "position"
"""How many gradients an accumulator holds once this micro-batch's is added."""
LOSS_SCALE = "loss scale"
SCALE_COUNTS = "scale counts"
"""How many tracked gradient elements of this update were small, and how many large."""
SCALE_STATE = SCALE_EXPONENT, SCALE_AGE = "scale exponent", "scale age"
"""The power of two in an automatic loss scale, and the updates since it was due to change."""


def variable(name: str) -> str:
    return f"variable/{name}"


def moment(weight: str, which: str) -> str:
    return f"moment/{which}/{weight}"


def accumulator(weight: str) -> str:
    return f"accumulator/{weight}"


def hyper(group: int) -> str:
    return f"hyper/{group}"


def committed(slot: str) -> str:
    """The copy of a slot as the last finished update left it."""
    return f"committed/{slot}"


def input_stream(index: int) -> str:
    return f"input/{index}"


def output_stream(index: int) -> str:
    return f"output/{index}"


def kind(slot: str) -> str:
    return slot.partition("/")[0]
