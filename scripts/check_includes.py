#!/usr/bin/python3
"""Fails on an #include that goes against the table of layers in docs/architecture.md."""
import re
import sys
from pathlib import Path

ROW = re.compile(r"\| `([a-z0-9/]+)` \|.*\| (.*) \|$")
INCLUDE = re.compile(r'\s*#\s*include\s*["<](.*)[">]')


def read_table(page: Path) -> dict[str, set[str]]:
    """Each folder, and the folders or single headers that its row names."""
    rows = (ROW.match(line) for line in page.read_text().partition("## Layers")[2]
            .partition("\n## ")[0].splitlines())
    return {row[1]: set(re.findall(r"`([^`]+)`", row[2])) for row in rows if row}


def reach(table: dict[str, set[str]], folder: str) -> set[str]:
    """A folder may also use whatever those that it names may use."""
    return {folder}.union(*(reach(table, used) for used in table.get(folder, ())))


def folder_of(table: dict[str, set[str]], path: Path) -> str | None:
    return next((str(parent) for parent in path.parents if str(parent) in table), None)


def violations(table: dict[str, set[str]], sources: Path, file: Path) -> list[str]:
    folder = folder_of(table, file.relative_to(sources))
    if not folder:
        return [f"{file}: its folder is not in the table"]
    allowed, found = reach(table, folder), []
    for number, line in enumerate(file.read_text().splitlines(), 1):
        if not (include := INCLUDE.match(line)):
            continue
        places = ((base / include[1]).resolve() for base in (file.parent, sources))
        if header := next((place for place in places if place.is_file()), None):
            name = header.relative_to(sources) if header.is_relative_to(sources) else header
            if folder_of(table, name) not in allowed and str(name) not in allowed:
                found.append(f"{file}:{number}: {folder} may not use {name}")
    return found


def main() -> int:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else ".").resolve()
    table = read_table(root / "docs/architecture.md")
    found = [text for file in sorted(root.glob("src/**/*.[ch]"))
             for text in violations(table, root / "src", file)]
    print(*found, sep="\n", end="\n" if found else "")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
