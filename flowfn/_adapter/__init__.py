"""LangGraph's dialect, translated to threads."""
