"""The agent that is a graph: `create_react_agent`."""
