"""The middleware that comes with flowfn, under LangChain's names."""
