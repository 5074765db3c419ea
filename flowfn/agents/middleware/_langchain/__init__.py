"""LangChain's own middleware in our agents. It is imported only for an agent that has some."""

from __future__ import annotations

from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware

from flowfn.agents.middleware._langchain.adopted import Adopted
from flowfn.agents.middleware._langchain.review import AdoptedReview


def adopt(original: Any) -> Adopted:
    return (AdoptedReview if isinstance(original, HumanInTheLoopMiddleware) else Adopted)(original)
