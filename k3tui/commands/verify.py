"""`k3tui verify`: checks a model's files, and says which must be fetched again."""

from argparse import Namespace
from pathlib import Path

from k3tui.catalog.find import repository_in
from k3tui.catalog.sums import DownloadRecord
from k3tui.catalog.verify import verify
from k3tui.commands.shared.console import Console
from k3tui.errors import ModelError
from k3tui.model import model_folder
from k3tui.reporter import Reporter
from k3tui.system import quote
from k3tui.text import printable
from k3tui.units import plural


def main(args: Namespace) -> int:
    with Console() as console:
        folder = model_folder(args.model, Reporter(console.report, on_notice=console.note))
        findings = verify(
            folder,
            deep=args.deep,
            layers=args.layers,
            allow_zeros=args.allow_zeros,
            report=console.report,
        )
    lines = [f"Checked {'; '.join(findings.checked)}.", *findings.notices, *findings.other_problems]
    if findings.bad_files:
        lines += [f"{path} {reason}." for path, reason in sorted(findings.bad_files.items())]
        count = plural(len(findings.bad_files), "file")
        lines.append(f"Fetch {count} again: {_how_to_fetch(folder, sorted(findings.bad_files))}.")
    elif not findings.other_problems:
        advice = "" if args.deep else " --deep checks the contents too."
        lines.append(f"Nothing is wrong.{advice}")
    print(printable("\n".join(lines)))
    return ModelError.exit_status if findings.bad_files or findings.other_problems else 0


def _how_to_fetch(folder: Path, bad_files: list[Path]) -> str:
    if folder.parent.name == "snapshots":  # deleting a link there would leave the damaged blob
        names = [path.relative_to(folder).as_posix() for path in bad_files]
        wanted = [repository_in(folder.parents[1]), *names, "--revision", folder.name]
        return f"run `hf download {quote(*wanted)} --force-download`"
    record = DownloadRecord.read(folder)
    wanted = [record.repository if record else "NAME", str(folder)]
    return f"delete what is named above, then run `k3tui download {quote(*wanted)}`"
