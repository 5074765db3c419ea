"""The parts of `flowfn.integrations.openai_agents`."""
