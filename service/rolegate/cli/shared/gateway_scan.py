"""What `gateway lock` and `scan --against` share: the flags for scanning a gateway's servers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from rolegate.cli.shared import upstreams
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import working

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
        with working("Scanning"):
            return upstreams.run(scan_servers(settings, names, person, self.timeout))
