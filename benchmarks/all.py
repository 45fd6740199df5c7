"""Run the benchmarks in this folder, and print their tables as one Markdown page.

Each runs with the commands that docs/performance.md gives for it, or else with its defaults. All of them take hours,
and want an otherwise idle machine.
"""

import argparse
import ast
import re
import shlex
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"


def scripts():
    """Each benchmark's source, by name. NAME_peers.py is a part of NAME.py."""
    sources = {path.stem: path.read_text("utf-8") for path in sorted(HERE.glob("*.py"))}
    return {
        name: ast.parse(text)
        for name, text in sources.items()
        if "__main__" in text and name != "all" and not name.endswith("_peers")
    }


def missing(tree):
    """What a script imports, anywhere in it, that is not installed."""
    names = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    return sorted({top for name in names if not find_spec(top := name.partition(".")[0])})


def documented(name):
    found = re.findall(rf"python benchmarks/{name}\.py([^`\n]*)", PAGE.read_text("utf-8"))
    return list(dict.fromkeys(tuple(shlex.split(options, comments=True)) for options in found)) or [()]


def run(name, tree, runs, dry):
    """Print one benchmark's section, and return whether nothing failed."""
    print(f"## {name}\n\n{ast.get_docstring(tree).splitlines()[0]}\n")
    if absent := missing(tree):
        print(f"Skipped: {', '.join(absent)} not installed. The top of benchmarks/{name}.py says what it needs.\n")
        return True
    statuses = []
    for options in runs:
        print(f"```sh\n{shlex.join(['python', f'benchmarks/{name}.py', *options])}\n```\n", flush=True)
        if not dry:
            began = time.monotonic()
            statuses.append(subprocess.run([sys.executable, HERE / f"{name}.py", *options]).returncode)
            ending = f"FAILED with status {statuses[-1]}" if statuses[-1] else "Done"
            print(f"\n{ending}, after {time.monotonic() - began:,.0f} s.\n", flush=True)
    return not any(statuses)


def main():
    known = scripts()
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The benchmarks are {', '.join(known)}.")
    parser.add_argument("chosen", nargs="*", metavar="NAME", help="only these; 'NAME OPTIONS' sets its own options")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--list", action="store_true", help="print the commands, and run none")
    arguments = parser.parse_args()
    chosen = [shlex.split(text) or [""] for text in arguments.chosen or known]
    if unknown := {*(words[0] for words in chosen), *arguments.skip} - known.keys():
        parser.error(f"there is no benchmark {min(unknown)!r}. Choose from {', '.join(known)}.")
    failed = [
        name
        for name, *options in chosen
        if name not in arguments.skip
        and not run(name, known[name], [options] if options else documented(name), arguments.list)
    ]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
