def look_and_pay(done):
    """Two tools, which note their calls in a list."""

    def look() -> str:
        """Look."""
        done.append("look")
        return "Looked"

    def pay(amount: int) -> str:
        """Pay."""
        done.append(amount)
        return "Paid"

    return [look, pay]
