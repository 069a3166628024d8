"""The protocol between the daemons of one job: membership, attempts, verdicts, directives and roll calls."""
