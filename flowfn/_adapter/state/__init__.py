"""A thread's state and history, as LangGraph shows them."""
