"""An MCP server on stdio, which writes its starts and its calls to the file that it is given."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("shop", log_level="ERROR")


def note(text):
    with Path(sys.argv[1]).open("a") as log:
        print(text, file=log)


@server.tool()
def stock(item: str) -> int:
    note(item)
    return len(item)


if __name__ == "__main__":
    note("started")
    server.run()
