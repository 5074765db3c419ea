"""An ordinary script, made durable by the lines marked `# flowfn`. No call in it was changed.

    python examples/compress_files.py SOURCE TARGET

It writes an .xz copy of each file in SOURCE to TARGET. If it is stopped or fails, run the same
command again, and it continues. Its runs are kept in .flowfn/runs.db: remove that to start over.
"""

import lzma
import shutil
import sys
from pathlib import Path

from flowfn import entrypoint, task  # flowfn


@task(inline=True)  # flowfn
def find_files(source: Path) -> list[Path]:
    return sorted(path for path in source.iterdir() if path.is_file())


@task(inline=True)  # flowfn
def compress(path: Path, target: Path) -> tuple[int, int]:
    packed = target / f"{path.name}.xz"
    with path.open("rb") as reader, lzma.open(packed, "wb") as writer:
        shutil.copyfileobj(reader, writer)
    print(f"compressed {path.name!r}")
    return path.stat().st_size, packed.stat().st_size


@entrypoint  # flowfn
def main(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    sizes = [compress(path, target) for path in find_files(source)]
    before, after = sum(size for size, _ in sizes), sum(size for _, size in sizes)
    print(f"{len(sizes)} files, from {before:,} bytes to {after:,}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    source, target = (Path(argument).resolve() for argument in sys.argv[1:])
    main.thread(f"{source} to {target}").run(source, target)  # flowfn: was main(source, target)
