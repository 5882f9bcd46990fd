"""Scans a gateway's servers, for `gateway init`, `gateway lock` and `scan --against`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from rolegate.cli.shared import upstreams
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import warn, working

if TYPE_CHECKING:
    from rolegate.gateway.scanning import Scan
    from rolegate.gateway.settings import Settings


@dataclass
class ScanFlags:
    user: Annotated[
        str,
        flag(
            "--as USER",
            'Scan a gateway\'s servers that have auth = "oauth" with the accounts that this user '
            "has connected.",
        ),
    ] = ""
    workspace: Annotated[
        str,
        flag(
            "--workspace WORKSPACE",
            "With --as: where the accounts were connected. Default: the gateway's own workspace.",
        ),
    ] = ""
    timeout: Annotated[
        int, flag("--timeout SECONDS", "How long each of a gateway's servers may take.", min=1)
    ] = 180

    def scan(self, settings: "Settings", names: Sequence[str]) -> "Scan":
        from rolegate.gateway.scanning import scan_servers
        from rolegate.mcp.proxy.settings import Person

        person = Person(self.user, self.workspace or settings.workspace)
        with working("Scanning") as show:

            def on_waiting(waiting: Sequence[str]) -> None:
                show(f"Scanning {', '.join(waiting)}")

            scan = upstreams.run(scan_servers(settings, names, person, self.timeout, on_waiting))
        for name, inventory in scan.inventories.items():
            if settings.holds_secret(str([inventory.entries, inventory.definitions.variants])):
                warn(
                    f"{name} lists a value that {settings.file.name} treats as a secret. If it is "
                    "one, keep the lock and the catalog private, and know that models see it too."
                )
        return scan
