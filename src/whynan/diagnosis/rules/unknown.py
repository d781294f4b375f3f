"""Located, but no rule fits."""

from __future__ import annotations

from whynan.diagnosis.case import Case, Verdict

_ACCOUNTS = {
    "constant": "It is written here as a constant: by the program, or by a torch function that has no answer.",
    "received": "It arrived from another rank.",
    "imported": "It entered torch here from outside, as from NumPy.",
    "unseen": "No traced op wrote it: suspect a custom kernel, NumPy or another thread just before this place.",
}


def judge(case: Case) -> Verdict:
    origin = case.origin
    account = _ACCOUNTS.get(origin.birth, f"{case.operation} gives {origin.census.kind} from finite inputs.")
    return Verdict("unknown", f"{account} {case.extent}", [])
