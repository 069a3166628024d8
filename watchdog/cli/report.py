"""`meshdog report`: what happened to a job, what it cost, and what to change."""

import json

import click

from watchdog.cli.client import Failure
from watchdog.cli.options import json_option, socket_option
from watchdog.common.stderr import print_line

_MAX_NAME_CHARS = 1200  # The most that a daemon accepts.
_INCIDENTS_IN_HTML = 50  # Of the verdicts, and again of all kinds.


@click.command()
@click.argument("job", required=False)
@json_option
@click.option("--html", "html_path", metavar="FILE", help="Write one page with charts and evidence; - is stdout.")
@socket_option
@click.option("--state-dir", metavar="DIR", help="Read the records stored in DIR, and ask no daemon.")
def report(job: str | None, as_json: bool, html_path: str | None, socket: str | None, state_dir: str | None) -> None:
    """Show where a job's time went, across its restarts and requeues.

    JOB is a job's name, its id, its scheduler's id, or the id of one of its incidents. The default is your latest job.
    It works while the job runs, and afterwards with no daemon.
    """
    import msgspec

    from watchdog.cli.report_sources import Sources
    from watchdog.core.runs.accounting import report_of

    if job is not None and not 0 < len(job) <= _MAX_NAME_CHARS:
        raise Failure(f"JOB must have 1 to {_MAX_NAME_CHARS:,} characters; leave it out for your latest job")
    if html_path == "-" and as_json:
        raise Failure("--html - and --json cannot both write to stdout; give --html a file's name")
    if html_path and html_path != "-" and html_path.startswith("-"):
        raise Failure(f"--html needs a file's name, and got {html_path!r}; use --html report.html, or - for stdout")
    sources = Sources(socket, state_dir)
    found = report_of(sources.find_job(job))
    if html_path is not None:
        from watchdog.cli import html_report

        verdicts = [attempt.incident for attempt in found.history if attempt.incident]
        wanted = (*verdicts[-_INCIDENTS_IN_HTML:], *found.incidents[-_INCIDENTS_IN_HTML:])
        _write(html_path, html_report.render(found, sources.incidents(wanted)))
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(found), indent=2))
    elif html_path is None:
        from watchdog.cli.views import report_view

        report_view.show(found)
    if html_path not in (None, "-"):
        print_line(f"wrote the report on job {found.job} to {html_path}")


def _write(path: str, page: str) -> None:
    if path == "-":
        click.echo(page.encode(), nl=False)
        return
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise Failure(f"--html: cannot write {path}: {error.strerror}; name a file in a folder of yours") from None
