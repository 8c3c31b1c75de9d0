"""The one place where tests reach into a loaded `LLM`."""


def engine_of(llm):
    return llm._dispatcher._ledger.engine


def ranks_of(llm):
    return llm._ranks
