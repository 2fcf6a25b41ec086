"""A self-test's findings as plain text to paste into a bug report. It names no path."""

import platform

from k3tui import __version__, machine
from k3tui.diagnostics.selftest import BudgetRun, SelfTest, Verdict
from k3tui.units import format_size, format_time, plural

_VERDICTS = {
    Verdict.PASSED: "Passed.",
    Verdict.FAILED: (
        "FAILED. Run `k3tui verify --deep` on the model. If its files are sound, please send us "
        "this report."
    ),
    Verdict.INCONCLUSIVE: "Inconclusive: nothing failed, but nothing shows the output to be right.",
    Verdict.STOPPED: "Stopped before the end.",
}


def format_report(test: SelfTest) -> str:
    sources = list(dict.fromkeys(check.source for check in test.checks if check.source))
    checks = [test.explanation]
    for check in test.checks:
        footnote = f" [{sources.index(check.source) + 1}]" if check.source else ""
        checks.append(f"{check.status.value:8} {check.name}: {check.detail}{footnote}")
    footnotes = [
        f"[{number}] From {source.credit}.\n    Trust: {source.trust}."
        for number, source in enumerate(sources, 1)
    ]
    facts = [f"{name:12} {value}" for name, value in _facts(test)]
    verdict = [_VERDICTS[test.verdict]]
    if test.verdict is Verdict.PASSED and test.layers < test.config.layers:
        verdict.append(f"Only the first {plural(test.layers, 'layer')} have been tested.")
    paragraphs = (facts, checks, footnotes, verdict)
    return "\n\n".join("\n".join(lines) for lines in paragraphs if any(lines))


def _facts(test: SelfTest) -> list[tuple[str, str]]:
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    cores = plural(machine.usable_cores(), "core")
    facts = [
        ("Version", f"k3tui {__version__}, Python {platform.python_version()}"),
        ("Machine", f"{system}, {cores}, {format_size(machine.total_memory())}"),
        ("Model", _describe_model(test)),
    ]
    if test.engine:
        facts.append(("Engine", test.engine))
    if test.runs:
        given, streamed = test.runs
        facts += [
            ("Speed", f"{_describe_run(given)}, in a budget of {format_size(given.ceiling)}"),
            ("", f"{_describe_run(streamed)}, all streamed"),
            ("logits_hash", given.logits_hash),
        ]
    return facts


def _describe_model(test: SelfTest) -> str:
    config, origin = test.config, test.origin
    if not origin:
        name = f"{config.family} architecture, hidden {config.hidden:,}, of unknown origin"
    elif origin.revision:
        name = f"{origin.repository} at {origin.revision[:12]}"
    else:
        name = origin.repository
    return f"{name}, {test.layers} of {plural(config.layers, 'layer')}"


def _describe_run(run: BudgetRun) -> str:
    return (
        f"{format_time(run.seconds_per_token)} a token, reading {format_size(run.bytes_per_token)}"
    )
