"""The schema of an interrupt's answer: how a type is described, and how an answer is checked."""
