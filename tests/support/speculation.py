"""What the tests of speculation share."""


def eager(llm):
    """Stops the clocks, by which draft tokens for a model this small would soon be given up."""
    llm.engine.speculator._clock = float
    if llm.engine.speculator.draft:
        llm.engine.speculator.draft._clock = float
    return llm
