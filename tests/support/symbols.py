"""The dynamic symbols of shared libraries."""
import subprocess


def defined_symbols(library):
    """As NAME, NAME@VERSION or, for the version that new programs bind to, NAME@@VERSION."""
    rows = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--extern-only", library],
                                   text=True)
    return {name for _, kind, name in map(str.split, rows.splitlines()) if kind != "A"}


def public_symbols(library):
    """Each public name of libibverbs's ABI, with its newest version."""
    pairs = [symbol.replace("@@", "@").split("@IBVERBS_1.") for symbol in defined_symbols(library)]
    by_age = sorted((int(pair[1]), pair[0]) for pair in pairs if len(pair) == 2)
    return set({name: f"{name}@IBVERBS_1.{minor}" for minor, name in by_age}.values())
