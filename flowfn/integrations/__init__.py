"""Make the agents of other frameworks durable. Each module needs the extra of its name."""
