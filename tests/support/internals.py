"""The one place where tests reach into a loaded `LLM`."""


def engine_of(llm):
    return llm._frontend.driver._tracker.engine


def ranks_of(llm):
    return llm._frontend.ranks
